"""The image's health check. It finds the server by the variables that the server itself reads."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

TIMEOUT_S = 5


def connect() -> HTTPConnection:
    host, port = os.environ["SALTERN_HOST"], int(os.environ["SALTERN_PORT"])
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if not os.environ.get("SALTERN_SSL_CERTFILE"):
        return HTTPConnection(host, port, timeout=TIMEOUT_S)
    # The certificate is for the server's public name, and nothing secret is sent.
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    return HTTPSConnection(host, port, timeout=TIMEOUT_S, context=trusting)


def main() -> int:
    connection = connect()
    try:
        connection.request("GET", "/health")
        response = connection.getresponse()
        print(response.read().decode())  # `docker inspect` shows it
    except (OSError, HTTPException) as error:
        print(f"no answer on port {connection.port}: {error}")
        return 1
    return 0 if response.status == 200 else 1


if __name__ == "__main__":
    sys.exit(main())
