//! Ctrl-Z: who gets it, and how sbx stops until `fg`.

use std::path::Path;

/// Programs that give Ctrl-Z to a job of their own, or to a program that does.
const JOB_CONTROL: [&str; 15] =
    ["sh", "ash", "bash", "dash", "ksh", "zsh", "fish", "tcsh", "nu", "tmux", "screen", "zellij", "su", "sudo", "ssh"];

/// Whether the guest's command has a use for Ctrl-Z. Any other would stop with no shell to return to.
pub fn has_job_control(command: &[String]) -> bool {
    let Some((program, arguments)) = command.split_first() else { return false };
    let is_known = Path::new(program).file_name().is_some_and(|name| JOB_CONTROL.iter().any(|known| name == *known));
    // `sbx shell` and wrappers like it end by becoming a shell.
    let runs_a_script = |pair: &[String]| {
        pair[0].starts_with('-') && pair[0].ends_with('c') && !pair[0].starts_with("--") && !pair[1].contains("exec ")
    };
    is_known && !arguments.windows(2).any(runs_a_script)
}

/// Stops this process's group, as the terminal would have. If no shell can continue it, the kernel does not stop it.
pub fn until_continued() {
    if let Err(error) = rustix::process::kill_current_process_group(rustix::process::Signal::TSTP) {
        tracing::warn!("cannot suspend: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_interactive_shell_gets_ctrl_z() {
        let gets_it = |line: &str| has_job_control(&shlex::split(line).unwrap());
        assert!(["bash", "/bin/zsh -l", "sudo -i", "tmux attach", "sh -c 'exec $SHELL'"].into_iter().all(gets_it));
        assert!(!["claude --continue", "vim bash", "bash -lc 'make test'", ""].into_iter().any(gets_it));
    }
}
