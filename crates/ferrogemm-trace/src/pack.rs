//! `ferrogemm trace pack`.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::Result;
use crate::document::{Node, Value, parse_toml};
use crate::field::{Field, read_document};
use crate::files::{self, LARGEST_DOCUMENT, about};
use crate::findings::{Findings, Place, printable};
use crate::folder::{Folder, solution_file_name, solution_text};
use crate::schema::{Solution, Source, Spec, stays_inside};
use crate::{count, require_known, selects};

const LARGEST_CONFIG: u64 = 1 << 20;
const SOURCE_EXTENSIONS: [&str; 12] =
    ["py", "cu", "cuh", "c", "cc", "cpp", "cxx", "h", "hh", "hpp", "inl", "ptx"];
const KEYS: [&str; 11] = [
    "name",
    "definition",
    "author",
    "description",
    "source_dir",
    "language",
    "entry_point",
    "target_hardware",
    "dependencies",
    "destination_passing_style",
    "binding",
];

#[derive(clap::Args)]
pub struct Arguments {
    /// A config.toml, or its folder
    source: PathBuf,
    /// File the solutions in this FlashInfer-Trace folder, which has their definitions
    #[arg(long, value_name = "FOLDER", conflicts_with = "output")]
    into: Option<PathBuf>,
    /// Write each solution as NAME.json in this folder
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    output: PathBuf,
    /// Only these variants
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    variants: Vec<String>,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let source = &arguments.source;
    let config =
        Place::file(&if source.is_dir() { source.join("config.toml") } else { source.into() });
    let findings = Findings::default();
    let variants = read_variants(&config, &findings).unwrap_or_default();
    let mut names = HashSet::new();
    let mut read = |field: &Field| {
        let solution = read_solution(field, &findings)?;
        let is_new = names.insert(solution.name.clone());
        if is_new { Some(solution) } else { field.get("name")?.fault("another variant has it") }
    };
    let solutions: Vec<_> = (variants.iter())
        .filter(|(key, _)| selects(&arguments.variants, key))
        .filter_map(|(_, settings)| read_document(settings, &config, &findings, &mut read))
        .collect();
    findings.print_warnings(&mut io::stderr())?;
    findings.print_faults(&mut io::stderr())?;
    findings.require_sound()?;
    require_known("--variants", &arguments.variants, |key| variants.iter().any(|v| v.0 == key))?;

    // Nothing is written until all of it can be.
    let folder = arguments.into.as_deref().map(Folder::open).transpose()?;
    if let Some(folder) = &folder {
        folder.findings.print_faults(&mut io::stderr())?;
    }
    let plan = |solution| {
        let path = match &folder {
            Some(folder) => folder.solution_path(solution)?,
            None => arguments.output.join(solution_file_name(solution)),
        };
        Ok((solution_text(solution, &path)?, path, solution.sources.len()))
    };
    let planned: std::result::Result<Vec<_>, String> = solutions.iter().map(plan).collect();
    for (text, path, sources) in planned.map_err(|reason| printable(&reason))? {
        files::replace(&path, &text).map_err(about(&path))?;
        writeln!(out, "Packed {} into {}", count(sources, "file"), path.display())?;
    }
    Ok(())
}

/// Each solution's key, and its settings as one table, whichever the dialect.
fn read_variants(config: &Place, findings: &Findings) -> Option<Vec<(String, Node)>> {
    let text = files::read_text(config, LARGEST_CONFIG, findings)?;
    let document = files::note(parse_toml(&text), config, findings)?;
    read_document(&document, config, findings, |top| {
        match (top.get("variants"), top.get("solution")) {
            (Some(variants), None) => {
                let common = top.optional("common", read_settings).unwrap_or_default();
                let read = |key: &str, variant: &Field| {
                    let line = variant.node.line;
                    let name = ("name".into(), Node { line, value: Value::Text(key.into()) });
                    Some(merge(line, [read_settings(variant)?, &[name], common]))
                };
                let all = variants.entries(read)?;
                if all.is_empty() { variants.fault("is empty") } else { Some(all) }
            }
            (None, Some(solution)) => {
                let layers = [top.required("build", read_settings)?, read_settings(&solution)?];
                Some(vec![(String::new(), merge(solution.node.line, layers))])
            }
            _ => top.fault("expected [solution] with [build], or else [variants.NAME] tables"),
        }
    })
}

fn read_settings<'a>(table: &Field<'a>) -> Option<&'a [(String, Node)]> {
    table.entries(|key, field| {
        if !KEYS.contains(&key) {
            field.warn("is not a known setting, and is ignored");
        }
        Some(())
    })?;
    table.object()
}

/// The first layer that has a key gives its value.
fn merge<const N: usize>(line: usize, layers: [&[(String, Node)]; N]) -> Node {
    let find = |key: &&str| layers.iter().copied().flatten().find(|entry| entry.0 == *key).cloned();
    Node { line, value: Value::Table(KEYS.iter().filter_map(find).collect()) }
}

fn read_solution(settings: &Field, findings: &Findings) -> Option<Solution> {
    let [name, definition, author] =
        ["name", "definition", "author"].map(|key| settings.required(key, Field::filled_text));
    let description = settings.optional("description", Field::text);
    let spec = Spec::read(settings, Some("cuda"))?;
    let sources = read_sources(settings, spec.language, findings)?;
    spec.find_entry(settings, &sources)?;
    Some(Solution {
        name: name?,
        definition: definition?,
        author: author?,
        spec,
        sources,
        description,
    })
}

fn read_sources(settings: &Field, language: &str, findings: &Findings) -> Option<Vec<Source>> {
    let base = settings.place.file.parent().filter(|base| *base != Path::new(""));
    let base = base.unwrap_or(Path::new("."));
    let given = settings.get("source_dir");
    let blamed = given.as_ref().unwrap_or(settings);
    let choices = match given.as_ref().map(Field::filled_text) {
        Some(name) => {
            let name = PathBuf::from(name?);
            if !stays_inside(&name) {
                return blamed.expected("a path inside the folder of this file");
            }
            [base.join(&name), base.join("solution").join(name)]
        }
        None => [base.join("solution").join(language), base.into()],
    };
    let Some(folder) = choices.iter().find(|folder| folder.is_dir()) else {
        return blamed.fault(format!("there is no folder {}", choices[0].display()));
    };
    // Links may share files between variants, but not fetch them from elsewhere.
    let real_base = base.canonicalize().map_or_else(|error| blamed.fault(error), Some)?;
    let leaves = |path: &Path| path.canonicalize().is_ok_and(|real| !real.starts_with(&real_base));
    let link_message = format!("is a link that leaves {}", real_base.display());
    if leaves(folder) {
        return blamed.fault(format!("{} {link_message}", folder.display()));
    }
    let (mut sources, mut bytes) = (Vec::new(), 0);
    for path in files::find(folder, &SOURCE_EXTENSIONS, findings) {
        let file = Place::file(&path);
        if leaves(&path) {
            return findings.fault(&file, link_message);
        }
        let name = path.strip_prefix(folder).ok().and_then(Path::to_str);
        let name = name.or_else(|| findings.fault(&file, "has a name that is not UTF-8"))?;
        let content = files::read_text(&file, LARGEST_DOCUMENT, findings)?;
        bytes += content.len() as u64;
        if bytes > LARGEST_DOCUMENT {
            return blamed.fault(format!("the sources exceed {} MiB", LARGEST_DOCUMENT >> 20));
        }
        // The format has no empty files, and packages need their __init__.py.
        let content = if content.is_empty() { "\n".into() } else { content };
        sources.push(Source { path: name.into(), content });
    }
    Some(sources)
}
