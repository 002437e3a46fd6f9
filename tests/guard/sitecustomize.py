"""Refuses, in this Python process, every connection and name look-up that would leave the machine.

GUARD_ALLOW lists further prefixes, for hosts in namespaces that a test made. GUARD_LOG names a file that
gets a line for each refusal.
"""


def forbid_network():
    import errno
    import os
    import sys

    def allowed(host):
        import ipaddress

        host = host.decode() if isinstance(host, bytes) else host
        if host in (None, "", "localhost"):
            return True
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return False
        extra = os.environ.get("GUARD_ALLOW", "").split()
        return (
            address.is_loopback
            or address.is_unspecified
            or any(address in ipaddress.ip_network(prefix) for prefix in extra)
        )

    def hook(event, args):
        if event not in watched:
            return
        if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
            if not isinstance(args[1], tuple) or not isinstance(args[1][0], str | bytes):
                return
            host = args[1][0]
        else:
            host = args[0]
        if allowed(host):
            return
        if log := os.environ.get("GUARD_LOG"):
            with open(log, "a") as file:
                file.write(f"{event} {host} by {sys.argv[:3]}\n")
        raise OSError(errno.ENETUNREACH, f"the test guard forbids reaching {host}")

    watched = frozenset(
        f"socket.{call}" for call in ("connect", "sendto", "sendmsg", "getaddrinfo", "gethostbyname")
    )
    sys.addaudithook(hook)


if __name__ == "sitecustomize":
    forbid_network()
