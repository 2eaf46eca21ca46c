//! `ferrogemm trace report`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::Result;
use crate::document::float_json;
use crate::findings::printable;
use crate::folder::Folder;
use crate::schema::{Performance, Trace, Workload};
use crate::{count, require_known, selects};

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder that holds traces/
    folder: PathBuf,
    /// Only these definitions
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    definitions: Vec<String>,
    /// Print one JSON object instead of tables
    #[arg(long)]
    json: bool,
}

/// All solutions' results for one workload on one kind of hardware.
struct Row<'a> {
    workload: &'a Workload,
    best: Option<(&'a str, Performance)>,
    passed: usize,
    tried: usize,
}

impl<'a> Row<'a> {
    fn add(&mut self, trace: &'a Trace) {
        self.tried += 1;
        let Some(times) = trace.evaluation.performance else { return };
        self.passed += 1;
        // A time that the file leaves out reads as zero, and must not win.
        let rank = |times: Performance| (times.latency_ms == 0.0, times.latency_ms);
        if self.best.is_none_or(|(_, best)| rank(times) < rank(best)) {
            self.best = Some((&trace.solution, times));
        }
    }
}

/// By definition and hardware, and then by the workload's sizes and identifier.
type Tables<'a> = BTreeMap<(&'a str, &'a str), BTreeMap<(Vec<u64>, &'a str), Row<'a>>>;

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let folder = Folder::open_whole(&arguments.folder)?;
    folder.findings.print_faults(&mut io::stderr())?;
    require_known("--definitions", &arguments.definitions, |name| {
        folder.definitions.contains_key(name) || folder.traces.iter().any(|t| t.definition == name)
    })?;
    let mut traces = folder.newest_traces();
    traces.retain(|trace| selects(&arguments.definitions, &trace.definition));
    let (mut tables, mut sizes) = (Tables::new(), BTreeMap::new());
    for trace in traces {
        let (workload, hardware) = (&trace.workload, &trace.evaluation.environment.hardware);
        // Writers may list one workload's axes in different orders.
        let sizes: &Vec<u64> = (sizes.entry((&trace.definition, &workload.uuid)))
            .or_insert_with(|| workload.axes.iter().map(|axis| axis.1).collect());
        let table = tables.entry((&trace.definition, hardware)).or_default();
        let empty = Row { workload, best: None, passed: 0, tried: 0 };
        table.entry((sizes.clone(), &workload.uuid)).or_insert(empty).add(trace);
    }
    if arguments.json {
        writeln!(out, "{:#}", to_json(&tables))?;
    } else {
        print(&folder, &tables, out)?;
    }
    folder.findings.require_sound()
}

fn to_json(tables: &Tables) -> Value {
    let results = tables.iter().flat_map(|((definition, hardware), rows)| {
        rows.values().map(move |row| {
            json!({
                "definition": definition,
                "hardware": hardware,
                "uuid": row.workload.uuid,
                "axes": row.workload.to_json()["axes"],
                "solution": row.best.map(|best| best.0),
                "latency_ms": row.best.map(|best| float_json(best.1.latency_ms)),
                "speedup_factor": row.best.map(|best| float_json(best.1.speedup_factor)),
                "passed": row.passed,
                "tried": row.tried,
            })
        })
    });
    json!({"version": 1, "results": results.collect::<Value>()})
}

fn print(folder: &Folder, tables: &Tables, out: &mut impl Write) -> io::Result<()> {
    if tables.is_empty() {
        writeln!(out, "There are no traces. `ferrogemm trace run` makes them")?;
    }
    for (index, (&(definition, hardware), rows)) in tables.iter().enumerate() {
        let gap = if index == 0 { "" } else { "\n" };
        writeln!(out, "{gap}{} on {}", printable(definition), printable(hardware))?;
        let labels: Vec<_> = rows.values().map(|row| printable(&row.workload.label())).collect();
        let width = labels.iter().map(|label| label.chars().count()).fold(8, usize::max);
        let mut line = |[label, time, speedup, passed, best]: [&str; 5]| {
            writeln!(out, "  {label:width$}  {time:>10}  {speedup:>8}  {passed:>8}  {best}")
        };
        line(["workload", "ms", "speed-up", "passed", "best solution"])?;
        for (row, label) in rows.values().zip(&labels) {
            let [time, speedup, best] = match row.best {
                Some((name, times)) => [
                    format!("{:.4}", times.latency_ms),
                    format!("{:.2}x", times.speedup_factor),
                    printable(name),
                ],
                None => ["-", "-", "none"].map(String::from),
            };
            line([label, &time, &speedup, &format!("{} of {}", row.passed, row.tried), &best])?;
        }
        let traced: std::collections::HashSet<_> = rows.keys().map(|key| key.1).collect();
        let workloads = folder.workloads.get(definition).into_iter().flatten();
        match workloads.filter(|workload| !traced.contains(workload.uuid.as_str())).count() {
            0 => {}
            untried => writeln!(out, "  and {} with no trace", count(untried, "workload"))?,
        }
    }
    Ok(())
}
