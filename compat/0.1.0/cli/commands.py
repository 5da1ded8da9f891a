"""The flags, exit statuses and JSON of `rdma-heap` 0.1.0, which is found in PATH.

    python3 commands.py Native    needs no device
    python3 commands.py Guest     needs the two devices and the addresses of scripts/rdma-vm
"""

import json
import os
import shutil
import subprocess
import tempfile
import unittest

MIB = 1 << 20

# A shape is a type, a tuple of types, a list of one shape, or a dict of the keys that must be there.
NULL = type(None)
USAGE = {"current": int, "peak": int}
STATS = {
    "in_use": USAGE, "committed": USAGE, "huge": USAGE, "registered": USAGE, "limit": (int, NULL), "pages": str,
    "regions": int, "registrations": int, "registrations_made": int, "arenas": list, "notices": [str],
    "devices": [{"name": str, "registered": USAGE, "registrations": int, "registrations_made": int}],
}
CHECK = {"check": str, "status": str, "cause": (str, NULL), "summary": str, "details": [str], "fixes": [str]}
ROUTE = {"device": str, "port": int, "gid_index": int, "numa_node": (int, NULL)}
DOCTOR = {"ok": bool, "host": str, "checks": [CHECK], "routes": [ROUTE], "stats": STATS}
END = {
    "host": str, "device": str, "software": bool, "gid_index": int, "gid_kind": str, "gid": str, "lid": int,
    "mtu": int,
}
COUNTED_END = {**END, "registrations": int, "counters": [{"name": str, "before": int, "after": int}]}
RESULT = {
    "operation": str, "size": int, "method": str, "messages": int, "depth": int, "bytes_per_second": float,
    "messages_per_second": float, "median_latency_seconds": float, "p99_latency_seconds": float,
    "registrations": int,
}
CLIENT = {"ok": bool, "client": COUNTED_END, "server": COUNTED_END, "results": [RESULT]}
SERVER = {"ok": bool, "client": END, "server": COUNTED_END}


def start(line, **variables):
    variables = {"RDMA_HEAP_" + name: value for name, value in variables.items()}
    return subprocess.Popen(
        ["rdma-heap", *line.split()], env={**os.environ, **variables}, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.PIPE,
    )


class Case(unittest.TestCase):
    def output(self, process, status=0):
        output, errors = process.communicate()
        self.assertEqual(process.returncode, status, f"{process.args}\n{output}{errors}")
        return output

    def report(self, process, shape, status=0):
        report = json.loads(self.output(process, status))
        self.assert_shape(report, shape, process.args[1])
        self.assertEqual(report["ok"], status == 0)
        return report

    def assert_shape(self, value, shape, path):
        if isinstance(shape, dict):
            self.assertIs(type(value), dict, path)
            for key in shape:
                self.assertIn(key, value, path)
                self.assert_shape(value[key], shape[key], f"{path}.{key}")
        elif isinstance(shape, list):
            self.assertIs(type(value), list, path)
            for item in value:
                self.assert_shape(item, shape[0], f"{path}[]")
        else:
            self.assertIn(type(value), shape if isinstance(shape, tuple) else (shape,), path)


class Native(Case):
    def environment(self, flags):
        return dict(line.partition("=")[::2] for line in self.output(start(f"run {flags} env")).splitlines())

    def test_help_version_and_completions(self):
        lines = ["-V", "--version", "help"]
        lines += [f"{command} {flag}" for command in ("", "doctor", "bw", "run") for flag in ("-h", "--help")]
        lines += [f"completions {shell}" for shell in ("bash", "zsh", "fish", "elvish", "powershell")]
        for line in lines:
            self.assertIn("rdma-heap", self.output(start(line)), line)

    def test_a_bad_flag_is_status_2(self):
        for command in ("doctor", "bw", "run"):
            self.output(start(f"{command} --no-such-flag"), 2)

    def test_doctor_tries_the_heap_that_it_is_asked_for(self):
        for flag in ("-s", "--size", "--initial"):
            report = self.report(start(f"doctor --json -d absent {flag} 96M --pages base"), DOCTOR, 1)
            self.assertGreaterEqual(report["stats"]["committed"]["current"], 96 * MIB)
            self.assertEqual(report["stats"]["pages"], "base")
            self.assertTrue([it for it in report["checks"] if it["status"] == "problem" and it["cause"]])

    def test_bw_reports_a_failure_as_json(self):
        self.report(start("bw --json --device absent"), {"ok": bool, "error": str}, 1)

    def test_run_sets_the_variables(self):
        found = self.environment("--initial 8M --limit 32M --pages base --report")
        for name, value in {"INITIAL": "8M", "LIMIT": "32M", "PAGES": "base", "REPORT": "1"}.items():
            self.assertEqual(found.get("RDMA_HEAP_" + name), value)
        self.assertIn("librdma_heap_mpi.so", found["LD_PRELOAD"])
        self.assertEqual(self.environment("--report=job")["RDMA_HEAP_REPORT"], "job")

    def test_run_preloads_the_library_that_it_is_given(self):
        with tempfile.TemporaryDirectory() as folder:
            copy = os.path.join(folder, "libother.so")
            os.symlink(os.path.join(os.path.dirname(shutil.which("rdma-heap")), "../lib/librdma_heap_mpi.so"), copy)
            self.assertIn(copy, self.environment(f"--library {copy}")["LD_PRELOAD"])

    def test_run_keeps_its_exit_statuses(self):
        for line, status in {"false": 1, "--library /absent true": 125, "/dev/null": 126, "/absent": 127}.items():
            self.output(start(f"run {line}"), status)


class Guest(Case):
    def setUp(self):
        self.assertIn("RDMA_VM", os.environ, "these tests use the guest's addresses")

    def test_doctor_reports_each_device_and_check(self):
        line = "doctor --json -s 2M -d rxe0 --device rxe1 --gid-index 1"
        report = self.report(start(line), DOCTOR)
        self.assertEqual([(it["device"], it["gid_index"]) for it in report["routes"]], [("rxe0", 1), ("rxe1", 1)])
        self.assertEqual(len(report["stats"]["devices"]), 2)
        names = "libibverbs device fork memlock huge-pages cgroup settings heap register userfaultfd mpi libfabric"
        self.assertLessEqual(set(names.split()), {it["check"] for it in report["checks"]})
        self.assertLessEqual({it["status"] for it in report["checks"]}, {"ok", "note", "warning"})

    def test_a_warning_fails_doctor_only_if_it_is_strict(self):
        lenient, strict = (start(f"doctor -s 2M {flags}", MISSPELT="1") for flags in ("-q", "--quiet --strict"))
        for output in (self.output(lenient), self.output(strict, 1)):
            self.assertIn("RDMA_HEAP_MISSPELT", output)
            self.assertNotIn("userfaultfd", output)

    def test_bw_in_loopback(self):
        line = "bw --json -d rxe0 --peer-device rxe1 -o send,read -s 64..256 -n 4 --timeout 120"
        report = self.report(start(line, INITIAL="2M"), CLIENT)
        self.assertEqual((report["client"]["device"], report["server"]["device"]), ("rxe0", "rxe1"))
        self.assertTrue(report["client"]["counters"])
        self.assertCountEqual(
            [(it["operation"], it["size"], it["method"]) for it in report["results"]],
            [(operation, size, "heap") for operation in ("send", "read") for size in (64, 256)],
        )

    def test_bw_between_a_server_and_a_client(self):
        server = start("bw --json --listen 192.0.2.2 --device rxe1 --timeout 120", INITIAL="2M")
        self.addCleanup(server.kill)
        line = "bw --json --connect 192.0.2.2:18517 --gid-index 1 --timeout 120 --compare"
        line += " --operation write --size 1K --size 4K --messages 4 --depth 2"
        report = self.report(start(line, INITIAL="2M"), CLIENT)
        self.report(server, SERVER)
        self.assertEqual(report["client"]["gid_index"], 1)
        self.assertCountEqual(
            [(it["operation"], it["size"], it["method"], it["depth"]) for it in report["results"]],
            [("write", size, method, 2) for size in (1024, 4096) for method in ("heap", "register", "bounce")],
        )


if __name__ == "__main__":
    unittest.main()
