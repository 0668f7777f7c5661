"""The KServe v2 protocol over HTTP. Needs the extra `serve`."""

from headrace.server.app import create_app

__all__ = ["create_app"]
