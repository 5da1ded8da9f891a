"""Builds records, passes them through JSON, and groups them."""

import json

total: int = 0
for _ in range(2):
    records = [{"id": i, "name": f"user{i}", "tags": [str(i % k) for k in range(1, 6)]} for i in range(12_000)]
    groups: dict[str, list[str]] = {}
    for record in json.loads(json.dumps(records)):
        groups.setdefault(record["tags"][4], []).append(record["name"].upper())
    total += sum(len(",".join(sorted(names))) for names in groups.values())
print(total)
