"""`saltern serve --tenants`, and SIGHUP."""

import os
import signal
import time

import httpx

from tests.launch.commands import alive, saltern, starting, wait_for

http = httpx.Client(timeout=90, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def test_a_bad_file_stops_the_start_before_any_model_is_sought(tmp_path):
    path = tmp_path / "tenants.toml"
    path.write_text('[tenants.acme]\nkey = "hush"\n')
    ended = saltern("serve", tmp_path, "--port", 0, "--tenants", path, "--admin-key", "hush")
    reason = "this key is also --admin-key; a tenant needs its own"
    assert (ended.returncode, ended.stderr) == (1, f"saltern: error: {path}, line 2: {reason}\n")


def test_sighup_reloads_the_file_for_every_frontend(tiny_model, tmp_path):
    path = tmp_path / "tenants.toml"
    path.write_text("tenants.acme.key = 'hush-0'")

    def reload(content, logged="Loaded "):
        before = server.log.count(logged)
        path.write_text(content)
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: server.log.count(logged) > before)

    def get(route, key):
        return http.get(server.url + route, headers={"x-api-key": key})

    def accepted():
        return [number for number in range(3) if get("/version", f"hush-{number}").is_success]

    flags = ("--tenants", path, "--admin-key", "hush-admin", "--frontends", 2, "--threads", 1)
    with starting(tiny_model, *flags, "--max-num-seqs", 1) as server:
        wait_for(lambda: "Loaded " in server.log)
        reload("tenants.acme.key = 'hush-1'")  # while the model loads
        assert accepted() == [1]
        facts = get("/server_info", "hush-admin")
        assert "hush" not in facts.text
        first, second = facts.json()["frontend_pids"]
        engine = facts.json()["engine_pid"]

        os.kill(second, signal.SIGSTOP)
        body = {"prompt": "One", "n": 4, "max_tokens": 400, "ignore_eos": True, "stream": True}
        url, key = f"{server.url}/v1/completions", {"x-api-key": "hush-1"}
        with http.stream("POST", url, json=body, headers=key) as reply:
            os.kill(engine, signal.SIGSTOP)  # so that the stream is still open
            many = "".join(f"tenants.t{number}.key = 'k{number}'\n" for number in range(4000))
            reload(many + "tenants.other.key = 'hush-2'")  # more than a socket's buffer holds
            os.kill(first, signal.SIGHUP)
            os.kill(engine, signal.SIGCONT)
            assert reply.read().count(b'"finish_reason":"length"') == 4
        assert accepted() == [2]

        reload("[tenants.acme]\nkey = 'hush-0'\nmax_request = 1", f"{path}, line 3: unknown")
        os.kill(second, signal.SIGCONT)
        os.kill(first, signal.SIGKILL)
        wait_for(lambda: not alive(first))
        assert accepted() == [2]
        os.kill(second, signal.SIGSTOP)  # which leaves only the replacement
        assert accepted() == [2]

        server.process.terminate()  # the stopped frontend keeps it draining
        wait_for(lambda: "Stopping" in server.log)
        reload("tenants.acme.key = 'hush-0'")
        os.kill(second, signal.SIGCONT)
        while server.process.poll() is None:
            server.process.send_signal(signal.SIGHUP)
            time.sleep(0.01)
        assert server.process.returncode == 0
        assert "hush" not in server.log
