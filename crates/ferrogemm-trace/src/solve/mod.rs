//! `ferrogemm trace solve`.

mod attention;
mod delta_net;
mod moe;
mod program;
mod recipes;
mod signature;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use super::count;
use super::files::{self, about};
use super::findings::printable;
use super::folder::{Folder, solution_text};
use super::schema::{Definition, Solution, Source, Spec};
use crate::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder that holds definitions/
    folder: PathBuf,
    /// Replace ferrogemm solutions that differ from the new ones, edited or not
    #[arg(long)]
    force: bool,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let folder = Folder::open(&arguments.folder)?;
    folder.findings.print_faults(&mut io::stderr())?;
    let mut unsolved = BTreeMap::<_, Vec<_>>::new();
    let mut solved = 0;
    for definition in folder.definitions.values() {
        let planned = solve(definition).and_then(|solution| {
            let path = folder.solution_path(&solution)?;
            Ok((solution_text(&solution, &path)?, path, solution))
        });
        let (text, path, solution) = match planned {
            Ok(planned) => planned,
            Err(reason) => {
                unsolved.entry(reason).or_default().push(&definition.name);
                continue;
            }
        };
        let shown = printable(&path.display().to_string());
        match folder.solutions.get(&solution.name) {
            Some((_, old)) if *old == solution => writeln!(out, "Up to date: {shown}")?,
            Some(_) if !arguments.force => {
                writeln!(out, "Kept {shown}, which differs. --force replaces it")?;
            }
            _ => {
                files::replace(&path, &text).map_err(about(&path))?;
                writeln!(out, "Wrote {shown}")?;
            }
        }
        solved += 1;
    }
    for (reason, names) in unsolved {
        writeln!(out, "Not solved: {}", printable(&reason))?;
        names.iter().try_for_each(|name| writeln!(out, "  {}", printable(name)))?;
    }
    writeln!(out, "Solved {solved} of {}", count(folder.definitions.len(), "definition"))?;
    folder.findings.require_sound()
}

fn solve(definition: &Definition) -> std::result::Result<Solution, String> {
    let program = recipes::program(definition)?;
    Ok(Solution {
        name: format!("ferrogemm_{}", definition.name),
        definition: definition.name.clone(),
        author: "ferrogemm".into(),
        description: Some(program.description.into()),
        spec: Spec {
            language: "python",
            target_hardware: vec!["cuda".into(), "cpu".into()],
            entry_file: "main.py".into(),
            entry_function: "run".into(),
            dependencies: vec!["ferrogemm".into()],
            destination_passing_style: true,
            binding: None,
        },
        sources: vec![Source { path: "main.py".into(), content: program.source }],
    })
}
