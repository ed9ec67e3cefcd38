#!/usr/bin/env bash
# Sets up, builds DETR, serves it, draws its detections on a few photos, replays and verifies them, and stops.
# Everything goes to the folder given, by default out/demo.
set -euo pipefail
root=$(dirname "$(readlink -f "$0")")/..
demo=$(realpath -m "${1:-$root/out/demo}")
"$root/scripts/setup.sh"
PATH=$root/.venv/bin:$PATH
mkdir -p "$demo"
cd "$demo"

step() { printf '\n$ %s\n' "$*"; "$@"; }

step dalidet build --out model_repository
echo
python "$root/scripts/demo_data.py" photos
step dalidet pack photos/labels.json --out shards

printf '\n$ dalidet serve --model-repository model_repository\n'
: > server.log
dalidet serve --model-repository model_repository --grpc-port 0 --http-port 0 --metrics-port 0 > server.log &
server=$!
trap 'kill "$server" 2>/dev/null; wait "$server" || true' EXIT
until url=$(grep -oP 'gRPC \K[^,]+' server.log); do
  kill -0 "$server" 2>/dev/null || exit 2
  sleep 0.2
done
cat server.log

step dalidet detect photos/astronaut.png photos/chelsea.png photos/coffee.png photos/motorcycle_left.png \
  --url "$url" --min-score 0.9 --draw pictures
step dalidet replay shards --url "$url" --out results --restart
step dalidet verify shards --url "$url" --out verification

echo
echo "The boxes are model-labelled by the checkpoint itself, so this AP shows agreement with it, not accuracy."
echo "Pictures are in $demo/pictures. Open $demo/results/report.html, and move its threshold."
