//! `ferrogemm trace validate`.

use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::Result;
use crate::findings::Place;
use crate::folder::Folder;
use crate::{Interpreter, count};

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder that holds definitions/, workloads/, solutions/ and traces/
    folder: PathBuf,
    #[command(flatten)]
    interpreter: Interpreter,
}

pub fn run(arguments: &Arguments, own_python: Option<&Path>, out: &mut impl Write) -> Result<()> {
    let folder = Folder::open_whole(&arguments.folder)?;
    let (findings, python) = (&folder.findings, arguments.interpreter.or(own_python));
    folder.check_blobs();
    if let Err(error) = check_syntax(&folder, python) {
        let message = format!("references and constraints were not parsed: {error}");
        findings.warn(&Place::file(python), message);
    }
    findings.print_warnings(out)?;
    findings.print_faults(out)?;
    writeln!(
        out,
        "Read {}, {}, {} and {}: {}, {}",
        count(folder.definitions.len(), "definition"),
        count(folder.workloads.values().map(Vec::len).sum(), "workload"),
        count(folder.solutions.len(), "solution"),
        count(folder.traces.len(), "trace"),
        count(findings.faults(), "fault"),
        count(findings.warnings(), "warning"),
    )?;
    findings.require_sound()
}

/// Has Python parse every reference and constraint, without executing them.
fn check_syntax(folder: &Folder, python: &Path) -> io::Result<()> {
    let mut pieces = Vec::new();
    for definition in folder.definitions.values() {
        pieces.push(("exec", &definition.reference));
        pieces.extend(definition.constraints.iter().map(|constraint| ("eval", constraint)));
    }
    let request: Value = pieces.iter().map(|(mode, code)| json!([mode, code.text])).collect();
    let mut input = tempfile::tempfile()?;
    input.write_all(request.to_string().as_bytes())?;
    input.rewind()?;
    // -I keeps the current folder, which may be the one under test, off the module path.
    let output =
        (Command::new(python).args(["-I", "-S", "-c", include_str!("../python/syntax.py")]))
            .stdin(input)
            .stderr(Stdio::null())
            .output()?;
    let problems: Vec<Option<String>> = serde_json::from_slice(&output.stdout)
        .map_err(|_| io::Error::other(format!("no answer, and {}", output.status)))?;
    for ((_, code), problem) in pieces.iter().zip(problems) {
        problem.and_then(|problem| folder.findings.fault::<()>(&code.place, problem));
    }
    Ok(())
}
