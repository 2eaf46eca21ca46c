//! A Solution: source files that implement a definition.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use serde_json::{Value, json};

use crate::field::Field;

#[derive(PartialEq)]
pub struct Solution {
    pub name: String,
    pub definition: String,
    pub author: String,
    pub spec: Spec,
    pub sources: Vec<Source>,
    pub description: Option<String>,
}

#[derive(PartialEq)]
pub struct Spec {
    pub language: &'static str,
    pub target_hardware: Vec<String>,
    pub entry_file: String,
    pub entry_function: String,
    pub dependencies: Vec<String>,
    /// Whether the outputs are the last arguments, rather than returned.
    pub destination_passing_style: bool,
    pub binding: Option<&'static str>,
}

#[derive(PartialEq)]
pub struct Source {
    pub path: String,
    pub content: String,
}

pub fn stays_inside(path: &Path) -> bool {
    path.components().all(|step| matches!(step, Component::Normal(_) | Component::CurDir))
}

impl Solution {
    pub fn read(field: &Field) -> Option<Self> {
        field.object()?;
        let [name, definition, author] =
            ["name", "definition", "author"].map(|key| field.required(key, Field::filled_text));
        let description = field.nullable("description", Field::text);
        let mut paths = HashSet::new();
        let sources = field
            .required("sources", |list| list.some_items(|source| read_source(source, &mut paths)));
        let spec = field.required("spec", |field| {
            let spec = Spec::read(field, None)?;
            spec.find_entry(field, sources.as_ref()?).map(|()| spec)
        });
        Some(Self {
            name: name?,
            definition: definition?,
            author: author?,
            spec: spec?,
            sources: sources?,
            description,
        })
    }

    pub fn to_json(&self) -> Value {
        let spec = &self.spec;
        let source = |source: &Source| json!({"path": source.path, "content": source.content});
        json!({
            "name": self.name,
            "definition": self.definition,
            "author": self.author,
            "description": self.description,
            "spec": {
                "language": spec.language,
                "target_hardware": spec.target_hardware,
                "entry_point": format!("{}::{}", spec.entry_file, spec.entry_function),
                "dependencies": spec.dependencies,
                "destination_passing_style": spec.destination_passing_style,
                "binding": spec.binding,
            },
            "sources": self.sources.iter().map(source).collect::<Value>(),
        })
    }
}

impl Spec {
    pub fn read(field: &Field, default_hardware: Option<&str>) -> Option<Self> {
        field.object()?;
        let languages = ["python", "triton", "cpp", "cuda", "tilelang"];
        let language = field.required("language", |language| language.one_of(&languages));
        let target_hardware = match default_hardware {
            Some(name) if field.get("target_hardware").is_none() => Some(vec![name.into()]),
            _ => field.required("target_hardware", |list| list.some_items(Field::text)),
        };
        let entry = field.required("entry_point", |entry| {
            match entry.text()?.split("::").collect::<Vec<_>>()[..] {
                [file, function] => Some((file.to_owned(), function.to_owned())),
                _ => entry.expected("a file and a function, as in \"main.py::run\""),
            }
        });
        let dependencies = field.optional("dependencies", |list| list.items(Field::filled_text));
        let style = field.optional("destination_passing_style", Field::flag);
        let binding = field.nullable("binding", |binding| binding.one_of(&["tvm-ffi", "torch"]));
        let (entry_file, entry_function) = entry?;
        Some(Self {
            language: language?,
            target_hardware: target_hardware?,
            entry_file,
            entry_function,
            dependencies: dependencies.unwrap_or_default(),
            destination_passing_style: style.unwrap_or(true),
            binding,
        })
    }

    /// `field` is the one that this was read from.
    pub fn find_entry(&self, field: &Field, sources: &[Source]) -> Option<()> {
        if sources.iter().any(|source| source.path == self.entry_file) {
            return Some(());
        }
        field.get("entry_point")?.fault(format!("{} is not among the sources", self.entry_file))
    }
}

fn read_source(source: &Field, paths: &mut HashSet<PathBuf>) -> Option<Source> {
    source.object()?;
    let path = source.required("path", |field| {
        let text = field.filled_text()?;
        let path = Path::new(&text);
        if !stays_inside(path) || path.file_name().is_none() || text.contains('\0') {
            return field.expected("a file's path inside the solution's folder");
        }
        let steps = path.components().filter(|step| *step != Component::CurDir);
        if paths.insert(steps.collect()) { Some(text) } else { field.fault("is given twice") }
    });
    let content = source.required("content", Field::filled_text);
    Some(Source { path: path?, content: content? })
}
