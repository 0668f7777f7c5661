// Philox-2x32-10 (Salmon et al., 2011): 64 random bits for each counter and key.
INLINE ulong{{ n }} philox{{ n }}(uint{{ n }} first, uint{{ n }} second, uint{{ n }} key) {
    UNROLL for (int round = 0; round < 10; round++, key += 0x9E3779B9u) {
        const ulong{{ n }} product = convert_ulong{{ n }}(first) * 0xD256D193ul;
        first = convert_uint{{ n }}(product >> 32) ^ key ^ second;
        second = convert_uint{{ n }}(product);
    }
    return upsample(first, second);
}
