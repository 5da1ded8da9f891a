# Builds objects, passes them through JSON, and groups them.
[range(12000) | {id: ., team: "t\(. % 977)", tags: [range(. % 5) | tostring]}]
| tojson | fromjson | group_by(.team) | map(map(.tags | length) | add) | add
