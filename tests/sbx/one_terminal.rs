//! The real Claude Code in tmux. `tests/slow` has the same with Codex.

crate::agent_in_tmux::agent_in_tmux!(claude_code, "claude", "ANTHROPIC_API_KEY");
