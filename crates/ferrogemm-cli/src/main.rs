use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(ferrogemm_cli::main(std::env::args_os(), None, None) as u8)
}
