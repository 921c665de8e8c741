# What each of the demos' containers runs. They order themselves by waiting for files, because
# not every Compose honours the conditions of depends_on.
set -eu

# provision SCENARIO RULE_KEY [OPTION...]: a kit into each party's volume. The CA's key is dropped.
provision() {
  [ -e /kits/server/kit.json ] && return
  scenario=$1 rule_key=$2
  shift 2
  set -f
  for pair in ${STRATEGY:+$rule_key=$STRATEGY} ${ATTACK:+attack.name=$ATTACK} \
      ${DATA:+data.name=$DATA} ${ROUNDS:+rounds=$ROUNDS} ${SET:-}; do
    set -- "$@" --set "$pair"
  done
  set +f
  kits=$(mktemp -d)
  trap 'rm -r "$kits"' EXIT
  fedthorn provision "/demo/$scenario.toml" --address server:9092 --out "$kits" "$@"
  for kit in "$kits"/client-* "$kits"/assistant-* "$kits"/helper "$kits"/server; do
    [ -d "$kit" ] || continue
    volume=/kits/${kit##*/}
    find "$kit" -type f ! -name kit.json -exec cp -p {} "$volume" \;
    cp -p "$kit/kit.json" "$volume/.kit.json"
    mv "$volume/.kit.json" "$volume/kit.json"
  done
}

# after FILE ROLE...: takes that role once the file is there.
after() {
  trap 'exit 143' TERM
  until [ -s "$1" ]; do sleep 0.2; done
  shift
  "$@"
}

# helper: makes its own key, hands in the public half, and becomes secure aggregation's helper.
helper() {
  [ -e /state/key.pub ] || fedthorn keygen /state/key
  cp /state/key.pub /work/.helper.pub && mv /work/.helper.pub /work/helper.pub
  party helper --key /state/key --out /state/record
}

# party COMMAND [OPTION...]: becomes that party, once its kit is there.
party() {
  after /kit/kit.json true
  command=$1
  shift
  exec fedthorn "$command" /kit "$@" ${DEVICE:+--set "train.device=$DEVICE"}
}

# collect: copies the run to a new folder on the host, when it ends or the demo is stopped.
collect() {
  stopped=
  trap 'stopped=yes' TERM INT
  until [ -e /work/run/report.html ] || [ -n "$stopped" ]; do sleep 0.2; done
  [ -d /work/run ] || return 0
  number=1
  until [ ! -e "/host/containers-$number" ]; do number=$((number + 1)); done
  cp -r /work/run "/host/containers-$number"
  chown -R --reference=/host "/host/containers-$number"
  echo "containers-$number"
}

# healthy: port 9092 (hexadecimal 2384) is listened on (state 0A) or connected to (01).
healthy() {
  cat /proc/net/tcp* | grep -Eq ':2384 [0-9A-F]+:0000 0A|:2384 01 '
}

"$@"
