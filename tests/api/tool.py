"""`sbx mcp serve`, with the protocol's own Python client."""

import os
import unittest
from pathlib import Path

from harness import SBX, eventually, left_behind
from mcp import Client, StdioServerParameters


class Tool(unittest.IsolatedAsyncioTestCase):
    async def test_code_runs_in_one_sandbox_that_goes_with_the_client(self):
        Path("notes").mkdir()
        Path("notes/a").write_text("shared")
        flags = ["mcp", "serve", "-m", "512m", "--mount", "notes:/notes:ro"]
        async with Client(StdioServerParameters(command=SBX, args=flags, env=dict(os.environ))) as client:

            async def run(code, **rest):
                result = await client.call_tool("run_code", {"code": code, **rest})
                return result.is_error, result.content[0].text

            (tool,) = (await client.list_tools()).tools
            self.assertEqual((tool.name, tool.input_schema["required"]), ("run_code", ["code"]))
            self.assertEqual(await run("open('/tmp/b', 'w').write('kept'); print(open('a').read())"), (False, "shared"))
            script = "-1; console.log(fs.readFileSync('/tmp/b', 'utf8'))"
            self.assertEqual(await run(script, language="javascript"), (False, "kept"))
            self.assertEqual(await run("echo no >&2; exit 3", language="bash"), (True, "[stderr]\nno\n[exit code 3]"))
            self.assertIn("Blocked by network policy", (await run("curl -s https://a.test", language="bash"))[1])
            self.assertIn("killed at its timeout", (await run("while True: pass", timeout_seconds=1.0))[1])
            self.assertIn("unknown variant `cobol`", (await run("", language="cobol"))[1])
            self.assertTrue(left_behind())
        eventually("its sandbox goes", lambda: not left_behind())
