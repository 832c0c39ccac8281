from tests.export.servers import receiver, rotel, silent_url

__all__ = ["receiver", "rotel", "silent_url"]
