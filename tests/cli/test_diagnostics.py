from tests.support.server import run_command


def test_check_masks_secrets_in_urls_and_command_arguments(tmp_path):
    (tmp_path / "streamweir.toml").write_text(
        '[mcp_servers.remote]\nurl = "http://me:secret-1@127.0.0.1:9/mcp?key=secret-2"\n'
        '[mcp_servers.local]\ncommand = "python --token secret-3"\nargs = ["secret-4"]\n'
    )

    result = run_command(tmp_path, "check")

    assert result.returncode == 0, result.stderr
    assert "secret-" not in result.stdout
    assert "@127.0.0.1:9/mcp?" in result.stdout
    assert '["python", ' in result.stdout
