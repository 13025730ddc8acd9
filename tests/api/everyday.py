"""The API as a program uses it, and as a careless one does."""

import json
import os
import ssl
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import HOME, ROOT, TOKEN, Case, Server, eventually, left_behind, sbx

from sbx import Client, CommandError, Entry, Mount, Rule, Sandbox, SbxError

HERE = Path.cwd()
MOCK = os.environ["MOCK_FLAGS"].split()
STATUS = "curl -sS -m 60 -o /dev/null -w '%{http_code}' "


class Everyday(Case):
    @classmethod
    def setUpClass(cls):
        for folder in ["data", "out/.git/hooks", "private"]:
            (HERE / folder).mkdir(parents=True, exist_ok=True)
        (HERE / "data/numbers").write_text("1 2 3")
        (HERE / "out/sbx.toml").write_text('mask = ["hidden"]\n')
        (HERE / "out/hidden").write_text("by the project")
        (HOME / "config.toml").parent.mkdir(exist_ok=True)
        (HOME / "config.toml").write_text('env = ["PERSONAL=mine"]\n')
        for name in ["OFFERED", "WITHHELD"]:
            stored = sbx(
                "secret", "set-custom", "--env", name, "--host", "allowed.test", "--value-stdin", input=name * 4
            )
            assert stored.returncode == 0, stored
        flags = "--listen 127.0.0.1:0 --mount data:/data:ro --mount out --secret OFFERED --deny-network denied.test"
        cls.server = cls.enterClassContext(Server(*flags.split(), "--max-sandboxes", "2", *MOCK))
        cls.client = cls.server.client
        mounts = [Mount(HERE / "out", "/work"), Mount(HERE / "data")]
        cls.box = Sandbox(
            mounts=mounts, secrets=["OFFERED"], env={"A": "a b"}, labels={"job": 'x"1'}, client=cls.client
        )
        cls.addClassCleanup(cls.box.remove, force=True)
        cls.path = f"/v1/sandboxes/{cls.box.name}"

    def is_running(self, pattern):
        return self.box.run(["sh", "-c", 'grep -qs "$0" /proc/[0-9]*/cmdline', pattern]).exit_code == 0

    def fetch(self, url):
        return self.box.run(STATUS + url).stdout

    def allow(self, host):
        self.box.change_policy(allow=[host])
        self.addCleanup(self.box.change_policy, remove=[host])

    def fork(self):
        fork = self.box.fork()
        self.addCleanup(fork.remove, force=True)
        return fork

    def test_commands(self):
        ran = self.box.run('echo "$A $B $PERSONAL$PWD"; cat; echo é >&2; exit 3', stdin="in", env={"B": "$(id)"})
        self.assertEqual((ran.exit_code, ran.stdout, ran.stderr), (3, "a b $(id) /work\nin", "é\n"))
        self.assertEqual(self.box.run("id -u; pwd", user="root", workdir="/tmp").stdout, "0\n/tmp\n")
        self.assertEqual(self.box.run(["no-such-program"]).exit_code, 127)
        self.assertRaises(CommandError, self.box.run, "false", check=True)

    def test_a_command_is_killed_at_its_timeout(self):
        slow = self.box.run("trap '' HUP TERM; sleep 901", timeout=2)
        self.assertEqual((slow.exit_code, slow.timed_out, self.is_running("90[1]")), (124, True, False))

    def test_long_output_is_truncated(self):
        much = self.box.run("head -c 5M /dev/zero | tr '\\0' a")
        self.assertEqual((much.truncated, len(much.stdout), much.exit_code), (True, 4 << 20, 0))

    def test_streams(self):
        with self.box.start("echo ready; cat") as process:
            output, data = iter(process), os.urandom(1 << 20)
            self.assertEqual(next(output).data, b"ready\n")
            with self.refused(409, "a command is running"):
                self.box.pause()
            threading.Thread(target=lambda: process.write(data, close=True)).start()
            self.assertEqual(b"".join(piece.data for piece in output), data)
            self.assertEqual(process.result.exit_code, 0)
        with self.refused(404, "has ended"):
            eventually("it is forgotten", lambda: process.write("late"))
        with self.box.start(["sleep", "600"]) as process:
            process.signal()
            self.assertEqual(process.wait().exit_code, 143)

    def test_a_client_that_leaves_or_never_reads_leaves_nothing(self):
        def begin(route, script):
            connection = self.server.connection()
            body = json.dumps({"command": ["sh", "-c", f"trap '' HUP; {script}"]})
            connection.request("POST", f"{self.path}/{route}", body, {"Authorization": f"Bearer {TOKEN}"})
            return connection

        def resident():
            return int(Path(f"/proc/{self.server.process.pid}/statm").read_text().split()[1]) * 4096

        def overfeed():
            with self.box.start(["sleep", "600"]) as process, self.refused(409, "stopped reading"):
                process.write(bytes(1 << 20))

        before, deaf = resident(), begin("processes", "yes deaf")
        overfed = self.enterContext(ThreadPoolExecutor()).submit(overfeed)
        eventually("it runs", lambda: self.is_running("dea[f]"))
        for route in ["exec", "processes"]:
            connection = begin(route, "sleep 902 & wait")
            eventually("it runs", lambda: self.is_running("90[2]"))
            connection.send(b"\r\n")
            threading.Event().wait(0.2)
            connection.close()
            eventually("it is killed", lambda: not self.is_running("90[2]"))
        self.box.write("whole", "old")
        connection = self.server.connection()
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Length": "100"}
        connection.request("PUT", f"{self.path}/files?path=whole", "half", headers)
        connection.close()
        eventually("the unread one is killed", lambda: threading.Event().wait(3) or not self.is_running("dea[f]"))
        self.assertLess(resident() - before, 32 << 20)
        self.assertEqual(self.box.read("whole"), b"old")
        deaf.close()
        overfed.result()

    def test_files_come_back_as_they_were_written(self):
        name, data = "-a b\n$(c)é", os.urandom(3 << 20)
        self.box.write(f"/tmp/new/{name}", data)
        self.box.write("/tmp/new/empty", b"")
        self.assertEqual([self.box.read(f"/tmp/new/{it}") for it in [name, "empty"]], [data, b""])
        self.assertRaises(SbxError, self.box.read, f"/tmp/new/{name}", limit=10)
        self.box.unlink("/tmp/new/empty")
        self.assertEqual(self.box.listdir("/tmp/new"), [Entry(name, "file", len(data))])
        self.box.write("~/note", "home")
        self.assertEqual(self.box.read("/home/agent/note"), b"home")
        self.assertIn("self", [entry.name for entry in self.box.listdir("/proc")])

    def test_mounts_are_the_hosts_folders(self):
        self.box.write("-result", self.box.read("/data/numbers"))
        self.assertEqual((HERE / "out/-result").read_text(), "1 2 3")

    def test_bad_file_requests(self):
        for status, cause, attempt in [
            (404, "has no", lambda: self.box.read("absent")),
            (404, "has no", lambda: self.box.read("hidden")),
            (409, "not a plain file", lambda: self.box.read("/dev/zero")),
            (409, "not a plain file", lambda: self.box.unlink("/tmp")),
            (409, "not a folder", lambda: self.box.listdir("/etc/passwd")),
            (409, "Permission denied", lambda: self.box.read("/etc/shadow")),
            (409, "Permission denied", lambda: self.box.read("/root/.bashrc")),
            (409, "Read-only", lambda: self.box.write("/data/numbers", "")),
            (400, "`..`", lambda: self.box.read("/tmp/../etc/passwd")),
        ]:
            with self.subTest(cause), self.refused(status, cause):
                attempt()

    def test_a_held_file_stops_a_removal(self):
        self.box.write(".git/hooks/pre-commit", "#!/bin/sh\n")
        self.assertFalse((HERE / "out/.git/hooks/pre-commit").exists())
        with self.refused(409, "held changes"):
            self.box.remove()

    def test_a_changed_policy_takes_effect(self):
        fetch = self.fetch
        self.assertEqual(fetch("https://allowed.test/echo"), "403")
        self.box.change_policy(allow=[Rule("*.test", methods=["GET"])])
        urls = ["https://allowed.test/echo", "-d x https://allowed.test/echo", "https://denied.test/echo"]
        self.assertEqual([fetch(url) for url in urls], ["200", "403", "403"])
        self.assertIn("*.test", [rule["network"] for rule in self.box.policy()["rules"]])
        self.box.change_policy(remove=["*.test"], preset="deny-all")
        self.assertEqual((fetch(urls[0]), self.box.policy()["preset"]), ("403", "deny-all"))

    def test_only_an_offered_secret_is_injected(self):
        self.allow("allowed.test")
        self.assertEqual(self.box.run('echo "${OFFERED:+yes} ${WITHHELD:-no}"').stdout, "yes no\n")
        self.assertEqual(self.fetch('-H "x-api-key: $OFFERED" https://allowed.test/echo'), "200")

    def test_a_caller_cannot_loosen_the_servers_rules(self):
        with self.refused(403, "only public names"):
            self.box.change_policy(allow=["localhost:22"])
        with self.refused(403, "deny denied.test"):
            self.box.change_policy(remove=["denied.test"])

    def test_events_are_numbered_without_a_gap(self):
        self.fetch("https://denied.test/echo")
        events = list(self.box.events())
        self.assertEqual([event["seq"] for event in events], list(range(1, len(events) + 1)))
        self.assertIn("denied.test", [event.get("host") for event in self.box.events(decision="deny")])

    def test_metrics_count_sent_bytes(self):
        self.allow("other.test")
        self.fetch("https://other.test/echo")
        metrics = self.server.raw("GET", "/metrics")[1]
        self.assertRegex(metrics, rf'sbx_sandbox_sent_bytes_total{{sandbox="{self.box.name}",label_job="x\\"1"}} [1-9]')

    def test_a_fork_resumes_with_its_own_ports(self):
        self.box.run("echo page >/tmp/page; python3 -m http.server -d /tmp 8000 >/dev/null 2>&1 &", check=True)
        eventually("it serves", lambda: self.box.run(STATUS + "localhost:8000").stdout == "200")
        fork = self.fork()
        fork.pause()
        self.assertEqual(fork.inspect()["status"], "paused")
        fork.resume()
        fork.write("/tmp/page", "fork")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url := f"http://127.0.0.1:{fork.publish(8000)}/page") as page:
            self.assertEqual((page.read(), self.box.read("/tmp/page")), (b"fork", b"page\n"))
        fork.unpublish(8000)
        self.assertRaises(OSError, opener.open, url)

    def test_a_sandboxs_own_token_reaches_nothing_else(self):
        fork = self.fork()
        with self.refused(429, "as many sandboxes as it may"):
            Sandbox(client=self.client)
        narrow = Client(self.server.url, fork.token)
        (own,) = Sandbox.all(client=narrow)
        self.assertEqual((own.name, own.run("hostname").stdout.strip()), (fork.name, fork.name))
        self.assertEqual([len(Sandbox.all(label, client=self.client)) for label in ['job=x"1', "job=y"]], [2, 0])
        routes = json.loads(self.server.raw("GET", "/openapi.json")[1])["paths"]
        for route, method in [(it, method) for it in routes if "{name}" in it for method in routes[it]]:
            with self.subTest(route), self.refused(404, "no sandbox"):
                narrow.call(method.upper(), route.format(name=self.box.name, id="1", sandbox_port=1), {})
        widening = [own.fork, own.renew, own.change_policy, lambda: own.publish(1), lambda: Sandbox(client=narrow)]
        for attempt in [*widening, lambda: narrow.call("GET", "/metrics")]:
            with self.refused(403, "own token"):
                attempt()
        forged = f"Bearer {self.box.name}.{fork.token.split('.')[1]}"
        self.assertEqual(self.server.raw("GET", self.path, Authorization=forged)[0], 401)
        own.remove(force=True)
        with self.refused(401, "is gone"):
            own.inspect()

    def test_bad_requests(self):
        all_of, out, data = "/v1/sandboxes", str(HERE / "out"), str(HERE / "data")
        self.assertEqual(self.server.raw("GET", all_of, Origin=self.server.url)[0], 200)
        for status, cause, method, path, body, headers in [
            (401, "no token", "GET", "/openapi.json", None, {"Authorization": None}),
            (401, "wrong", "GET", all_of, None, {"Authorization": f"Bearer {TOKEN}x"}),
            (403, "Host", "GET", all_of, None, {"Host": "rebound.test"}),
            (403, "Origin", "GET", all_of, None, {"Origin": "https://page.test"}),
            (400, "`..`", "GET", f"{all_of}/%2e%2e/policy", None, {}),
            (404, "no such route", "GET", "/v2", None, {}),
            (405, "no such method", "PUT", all_of, None, {}),
            (400, "lable", "GET", f"{all_of}?lable=a", None, {}),
            (400, "not JSON", "POST", all_of, "{", {}),
            (413, "larger than 1MiB", "POST", all_of, " " * (8 << 20), {}),
            (413, "larger than 1MiB", "POST", all_of, iter([b" " * 4096] * 300), {}),
            (413, "larger than 1GiB", "PUT", f"{self.path}/files?path=a", "", {"Content-Length": str(1 << 31)}),
            (422, "unknown field `ttl`", "POST", all_of, {"ttl": 1}, {}),
            (422, "rules[0].network", "POST", all_of, {"rules": [{"effect": "allow", "network": "a b"}]}, {}),
            (422, "command", "POST", f"{self.path}/exec", {"command": []}, {}),
            (403, "at most", "POST", all_of, {"ttl_seconds": 10**6}, {}),
            (403, "not started with", "POST", all_of, {"mounts": [{"path": str(HERE / "private")}]}, {}),
            (403, "only for reading", "POST", all_of, {"mounts": [{"path": data, "read_only": False}]}, {}),
            (400, "`..`", "POST", all_of, {"mounts": [{"path": f"{out}/../private"}]}, {}),
            (422, "cannot appear at", "POST", all_of, {"mounts": [{"path": out, "target": "/etc"}]}, {}),
            (422, "cannot appear at", "POST", all_of, {"mounts": [{"path": out, "target": "/a\0"}]}, {}),
            (403, "not started with", "POST", all_of, {"secrets": ["WITHHELD"]}, {}),
            (403, "where a key is sent", "POST", all_of, {"env": {"ANTHROPIC_BASE_URL": "https://a.test"}}, {}),
        ]:
            with self.subTest(cause):
                found, text = self.server.raw(method, path, body, **headers)
                self.assertEqual(found, status, text)
                self.assertIn(cause, json.loads(text)["message"])

    def test_the_users_own_run_never_lands_in_a_callers_sandbox(self):
        made = sbx("create", "shell", "-m", "512m", "out:/work")
        self.addCleanup(sbx, "rm", "-f", "shell-out")
        self.assertEqual(made.stdout, "shell-out\n", made)
        with self.refused(404, "no sandbox"):
            Sandbox.connect("shell-out", client=self.client)

    def test_another_server_has_only_what_it_was_started_with(self):
        with Server("--listen", "127.0.0.1:0", "--name", "other") as other, self.refused(404, "no sandbox"):
            Sandbox.connect(self.box.name, client=other.client)
        with Server("--listen", "127.0.0.1:0") as narrower, self.refused(403, "not started with"):
            Sandbox.connect(self.box.name, client=narrower.client).run("true")
        self.assertEqual(self.box.inspect()["status"], "paused")


class Lifetimes(Case):
    def test_sandboxes_outlive_the_server_but_not_their_time(self):
        def own_rules():
            return [(it["effect"], it["network"]) for it in kept.policy()["rules"] if it["origin"] == "this sandbox"]

        with Server("--allow-network", "localhost:9,a.test", token=None) as server:
            self.assertEqual((HOME / "api.sock").stat().st_mode & 0o777, 0o600)
            kept, short = Sandbox(), Sandbox()
            self.assertEqual(kept.run("echo kept >note; pwd; ls").stdout, "/home/agent\nnote\n")
            self.assertEqual(own_rules(), [("allow", "localhost:9"), ("allow", "a.test")])
            short.renew(2)
            server.process.kill()
        eventually("it goes with no server", lambda: not (HOME / "sandboxes" / short.name).exists())
        Path("passing.toml").write_text('[[rule]]\neffect = "deny"\nnetwork = "b.test"\nexpires = 2999-01-01T00:00:00Z')
        with Server("--policy", "passing.toml", token=None):
            self.assertEqual(own_rules(), [("allow", "a.test"), ("deny", "b.test")])
            with self.refused(403, "deny b.test"):
                kept.change_policy(deny=[Rule("b.test", ttl_seconds=1)])
            self.assertEqual(Sandbox.connect(kept.name, client=Client(token=kept.token)).read("note"), b"kept\n")
            (HERE / "sum.py").write_text("print('hi'); open('out/sum', 'w').write(str(eval(open('terms').read())))")
            (HERE / "terms").write_text("40 + 2")
            said = subprocess.check_output(
                [sys.executable, ROOT / "examples/code-interpreter/run.py", "sum.py", "terms"]
            )
            self.assertEqual((said, (HERE / "out/sum").read_text()), (b"hi\n", "42"))
            kept.pause()
            kept.renew(1)
            eventually("a paused one goes too", lambda: not left_behind())

    def test_short_jobs_leave_nothing(self):
        count = int(os.environ.get("SBX_JOBS", "4"))

        def job(number):
            with Sandbox(client=server.client) as sandbox:
                return sandbox.run(f"ls; touch {number}; echo $(({number} * {number}))", check=True).stdout

        with Server("--listen", "127.0.0.1:0", "--max-sandboxes", "4") as server:
            with ThreadPoolExecutor(4) as pool:
                self.assertEqual(list(pool.map(job, range(count))), [f"{it * it}\n" for it in range(count)])
            self.assertEqual(Sandbox.all(client=server.client), [])
            self.assertEqual(left_behind(), [])
            gone = server.connection()
            gone.request("POST", "/v1/sandboxes", "{}", {"Authorization": f"Bearer {TOKEN}"})
            eventually("it is being made", left_behind)
            gone.close()
            eventually("one whose caller left is removed", lambda: not left_behind())

    def test_beyond_loopback_needs_tls(self):
        refused = sbx("serve", "--listen", "192.0.2.1:8080")
        self.assertEqual((refused.returncode, "unencrypted" in refused.stderr), (1, True), refused)
        request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -keyout key -out certificate -addext"
        subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
        flags = ["--listen", "127.0.0.1:0", "--tls-cert", "certificate", "--tls-key", "key"]
        with Server(*flags, tls=ssl.create_default_context(cafile="certificate")) as server:
            self.assertEqual(Sandbox.all(client=server.client), [])
            self.assertRaises(SbxError, Sandbox.all, client=Client(server.url.replace("https", "http"), TOKEN))
