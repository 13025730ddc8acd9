//! Init as an executable of its own, which a release builds statically. See `docs/releasing.md`.

fn main() -> std::process::ExitCode {
    sbx_init::main()
}
