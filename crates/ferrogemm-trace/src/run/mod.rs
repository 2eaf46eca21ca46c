//! `ferrogemm trace run`.

mod journal;
mod judge;
mod session;
mod worker;

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::value_parser;
use serde_json::json;

use self::journal::Journal;
use self::session::{Launcher, Session};
use super::findings::printable;
use super::folder::Folder;
use super::schema::{Definition, Evaluation, Solution, Status, Workload};
use super::{Interpreter, count, require_known, selects};
use crate::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder that holds definitions/, workloads/ and solutions/
    folder: PathBuf,
    /// Only these definitions
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    definitions: Vec<String>,
    /// Only these solutions
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    solutions: Vec<String>,
    /// cpu, cuda or cuda:N. auto takes the first GPU if there is one
    #[arg(long, default_value = "auto")]
    device: String,
    /// Seconds that a solution may take to build, and then for each workload
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = value_parser!(u64).range(1..))]
    timeout: u64,
    /// Sets of random inputs to check
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    trials: u32,
    /// The most calls to time. Slow code gets fewer
    #[arg(long, default_value_t = 50, value_parser = value_parser!(u32).range(1..))]
    iterations: u32,
    #[command(flatten)]
    tolerances: judge::Tolerances,
    /// Also run what has a trace already
    #[arg(long)]
    again: bool,
    #[command(flatten)]
    interpreter: Interpreter,
}

/// Pairs of a solution and a workload.
#[derive(Default)]
struct Tally {
    passed: usize,
    failed: usize,
    skipped: usize,
    /// Of those that passed or failed, how many did so in an earlier run.
    earlier: usize,
}

impl Tally {
    fn add(&mut self, status: Status) {
        *(if status == Status::Passed { &mut self.passed } else { &mut self.failed }) += 1;
    }
}

struct Run<'a> {
    arguments: &'a Arguments,
    journal: Journal,
    launcher: Launcher<'a>,
    /// Results on this hardware, by definition, solution and workload.
    earlier: HashMap<[&'a str; 3], &'a Evaluation>,
    tally: Tally,
}

pub fn run(arguments: &Arguments, own_python: Option<&Path>, out: &mut impl Write) -> Result<()> {
    let journal = Journal::lock(&arguments.folder)?;
    let folder = Folder::open_whole(&arguments.folder)?;
    folder.findings.print_faults(&mut io::stderr())?;
    let jobs = select(arguments, &folder)?;
    for fragment in &folder.fragments {
        let aside = journal.set_aside(fragment)?;
        let note = format!("Moved the unfinished {} to {}", fragment.place, aside.display());
        writeln!(out, "{}", printable(&note))?;
    }

    let launcher = Launcher::new(arguments.interpreter.or(own_python), &arguments.device)?;
    let hardware = &launcher.environment.hardware;
    writeln!(out, "Running {} on {}", count(jobs.len(), "solution"), printable(hardware))?;
    let earlier = (folder.newest_traces().into_iter())
        .filter(|trace| !arguments.again && trace.evaluation.environment.hardware == *hardware)
        .map(|t| ([&*t.definition, &*t.solution, &*t.workload.uuid], &t.evaluation))
        .collect();
    let mut run = Run { arguments, journal, launcher, earlier, tally: Tally::default() };
    for (definition, solution) in jobs {
        run.solution(definition, solution, folder.workloads_of(definition), out)?;
    }

    let Tally { passed, failed, skipped, earlier } = run.tally;
    write!(out, "{passed} passed, {failed} failed, {skipped} skipped")?;
    match earlier {
        0 => writeln!(out)?,
        _ => writeln!(out, "; {earlier} from earlier runs, which --again repeats")?,
    }
    folder.findings.require_sound()?;
    if failed + skipped > 0 { Err("not every solution passed".into()) } else { Ok(()) }
}

fn select<'a>(
    arguments: &Arguments,
    folder: &'a Folder,
) -> Result<Vec<(&'a Definition, &'a Solution)>> {
    let Arguments { definitions, solutions, .. } = arguments;
    require_known("--definitions", definitions, |name| folder.definitions.contains_key(name))?;
    require_known("--solutions", solutions, |name| folder.solutions.contains_key(name))?;
    let mut jobs: Vec<_> = (folder.solutions.values())
        .filter_map(|(_, solution)| Some((folder.definitions.get(&solution.definition)?, solution)))
        .filter(|job| selects(definitions, &job.0.name) && selects(solutions, &job.1.name))
        .filter(|job| !folder.workloads_of(job.0).is_empty())
        .collect();
    jobs.sort_by_key(|job| &job.0.name);
    if jobs.is_empty() {
        let advice = "`trace solve` and `trace pack` write solutions";
        return Err(format!("no chosen definition has a workload and a solution. {advice}").into());
    }
    Ok(jobs)
}

impl Run<'_> {
    fn cannot_build(&self, solution: &Solution) -> Option<String> {
        match solution.spec.language {
            "python" => None,
            "triton" => self.launcher.no_triton.clone(),
            other => Some(format!(
                "cannot build {other}, only python and triton. flashinfer-bench can build it"
            )),
        }
    }

    fn solution(
        &mut self,
        definition: &Definition,
        solution: &Solution,
        workloads: &[Workload],
        out: &mut impl Write,
    ) -> Result<()> {
        writeln!(out, "{} for {}", printable(&solution.name), printable(&definition.name))?;
        if let Some(reason) = self.cannot_build(solution) {
            self.tally.skipped += workloads.len();
            return Ok(writeln!(out, "  skipped: {reason}")?);
        }
        let mut session = Session::new(self.arguments, definition, solution);
        for workload in workloads {
            let fingerprint = session.fingerprint(workload);
            let label = printable(&workload.label());
            // flashinfer-bench's traces have no fingerprint, and are taken on trust.
            let earlier = (self.earlier.get(&[&*definition.name, &solution.name, &workload.uuid]))
                .filter(|old| old.fingerprint.as_ref().is_none_or(|old| *old == fingerprint));
            if let Some(status) = earlier.map(|old| old.status) {
                self.tally.add(status);
                self.tally.earlier += 1;
                writeln!(out, "  {label}: {} earlier", status.name())?;
                continue;
            }
            let outcome = match session.evaluate(&mut self.launcher, workload)? {
                Ok(outcome) => outcome,
                Err(reason) => {
                    self.tally.skipped += 1;
                    writeln!(out, "  {label}: skipped: {}", printable(&reason))?;
                    continue;
                }
            };
            let evaluation = Evaluation {
                status: outcome.status,
                environment: self.launcher.environment.clone(),
                timestamp: journal::now(),
                log: outcome.log,
                correctness: outcome.correctness,
                performance: outcome.performance,
                fingerprint: Some(fingerprint),
            };
            let trace = json!({
                "definition": definition.name,
                "workload": workload.to_json(),
                "solution": solution.name,
                "evaluation": evaluation.to_json(),
            });
            self.journal.append(definition, &trace)?;
            self.tally.add(outcome.status);
            let detail = outcome.performance.map_or(printable(&outcome.reason), |times| {
                format!(
                    "{:.4} ms, {:.2}x the reference's speed",
                    times.latency_ms, times.speedup_factor
                )
            });
            writeln!(out, "  {label}: {}: {detail}", outcome.status.name())?;
        }
        Ok(())
    }
}
