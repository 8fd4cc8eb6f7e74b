#!/bin/sh
# Serve runs this wrapper instead of HAProxy, as: haproxy.sh -db -f CONFIG ...
set -e
# Until the application is up, Serve makes HAProxy return 404, which on some routes means "unknown id". Return 503.
sed -i 's/^\( *http-request return status\) 404 content-type text\/plain .*/\1 503 hdr Retry-After 1 content-type application\/json string "{\\"error\\": \\"The service is starting. Try again shortly.\\"}"/' "$3"
# Disable disconnect detection: a request shares its batch with others, so cancelling it saves no work.
sed -i '/^frontend http_frontend/a\    http-request set-header x-request-disconnect-disabled ?1' "$3"
# If Serve is killed, HAProxy must exit too and release the port.
exec setpriv --pdeathsig KILL "$MULTICRIT_HAPROXY" "$@"
