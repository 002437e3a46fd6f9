#!/bin/sh
# Writes pipeline.yaml and its two components. A component needs only the places: its step gives the paths.
set -eu
cd "$(dirname "$0")"

# Renders a component, and prints the line that `render` gives for its step.
component() {
  said=$(amldask render --standalone "$1.py" --component --nodes 2 --lifetime 1h --output "$1.yaml" 2>&1) || failed=1
  printf '%s\n' "$said" >&2
  [ -z "${failed:-}" ] && printf '%s\n' "$said" | grep '^private_file: '
}

simulate=$(export AMLDASK_OUTPUTS=/readings=step && component simulate)
summarise=$(export AMLDASK_MOUNTS=/readings=step AMLDASK_OUTPUTS=/summary=step && component summarise)

while IFS= read -r line; do
  case $line in
    *"private_file: of simulate") line="      $simulate" ;;
    *"private_file: of summarise") line="      $summarise" ;;
  esac
  printf '%s\n' "$line"
done < pipeline.template.yaml > pipeline.yaml
