// An entry is a key and the position it came from, which breaks ties. LAST comes after every real one.
{% if wide %}
#define ENTRY long2
#define MAKE_ENTRY(key, at) (long2)(key, at)
#define KEY(entry) (entry).x
#define POSITION(entry) (int)(entry).y
INLINE int before(long2 a, long2 b) { return a.x < b.x || (a.x == b.x && a.y < b.y); }
{% else %}
#define ENTRY long
#define MAKE_ENTRY(key, at) upsample(key, (uint)(at))
#define KEY(entry) (int)((entry) >> 32)
#define POSITION(entry) (int)(entry)
#define before(a, b) ((a) < (b))
{% endif %}
#define LAST (ENTRY)LONG_MAX

// A pass reads COUNT entries a row, and keeps the first KEPT of each of its PIECES.
{% if source %}
#define GET(row, at) ((at) < COUNT ? ((global const ENTRY *){{ source }})[(row) * COUNT + (at)] : LAST)
{% else %}
#define GET(row, at) ((at) < COUNT ? MAKE_ENTRY(key1(row, at), at) : LAST)
{% endif %}
{% if result %}
#define PUT(row, at, entry) ((global ENTRY *){{ result }})[(row) * PIECES * KEPT + (at)] = (entry)
{% else %}
#define PUT(row, at, entry) finish(row, at, POSITION(entry))
{% endif %}
