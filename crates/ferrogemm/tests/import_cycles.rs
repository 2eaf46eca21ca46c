//! No folder of the library, and so no operation, imports itself by way of others.
//!
//! At every level, the modules side by side must form no cycle that has a folder in it. At the top,
//! single files count too. A folder's own `mod.rs` stands above its modules, and is in no cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

/// A module, or an item in one, from the crate's root.
type ItemPath = Vec<String>;
/// Each module's source.
type Sources = BTreeMap<ItemPath, String>;

fn read_sources(folder: &Path, module: &[String], sources: &mut Sources) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let own = if name == "mod" || name == "lib" {
            module.to_vec()
        } else {
            [module, &[name]].concat()
        };
        if path.is_dir() {
            read_sources(&path, &own, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.insert(own, fs::read_to_string(path).unwrap());
        }
    }
}

/// Every path in the tokens as it is written, with the groups of `use` spelled out. Those within an
/// inline module start with one `super` less.
fn written_paths(tokens: TokenStream, prefix: &[String], depth: usize, paths: &mut Vec<ItemPath>) {
    let (mut path, mut continues, mut recent) =
        (prefix.to_vec(), true, [String::new(), String::new()]);
    let finish = |path: &mut ItemPath, paths: &mut Vec<ItemPath>| {
        let inner = path.iter().take(depth).take_while(|name| *name == "super").count();
        paths.push(std::mem::replace(path, prefix.to_vec()).split_off(inner));
    };
    for token in tokens {
        let text =
            if matches!(token, TokenTree::Ident(_)) { token.to_string() } else { String::new() };
        match token {
            TokenTree::Punct(mark) if mark.as_char() == ':' => continues = true,
            TokenTree::Group(group) if continues && path.len() > prefix.len() => {
                written_paths(group.stream(), &path, depth, paths);
                path.truncate(prefix.len());
            }
            TokenTree::Group(group) => {
                finish(&mut path, paths);
                written_paths(group.stream(), &[], depth + usize::from(recent[0] == "mod"), paths);
            }
            TokenTree::Ident(_) => {
                // After `name:`, a type's path starts anew.
                let starts_anew =
                    text == "crate" || (text == "super" && path.iter().any(|name| name != "super"));
                if !continues || starts_anew {
                    finish(&mut path, paths);
                }
                path.push(text.clone());
                continues = false;
            }
            _ => finish(&mut path, paths),
        }
        recent = [std::mem::take(&mut recent[1]), text];
    }
    finish(&mut path, paths);
}

fn paths_in(source: &str) -> Vec<ItemPath> {
    let mut paths = Vec::new();
    written_paths(source.parse().unwrap(), &[], 0, &mut paths);
    paths
}

/// Where each name that the root exports is defined.
fn root_exports(sources: &Sources) -> BTreeMap<String, ItemPath> {
    let is_module = |name: &String| sources.contains_key(std::slice::from_ref(name));
    let mut exports: Vec<_> = paths_in(&sources[&Vec::new()])
        .into_iter()
        .filter(|path| path.len() > 1 && is_module(&path[0]))
        .collect();
    let registry = sources
        .get(&vec!["ops".to_owned()])
        .and_then(|source| source.split_once("\noperations! {"));
    for line in registry.map_or("", |parts| parts.1).lines() {
        let mut names = line.split([' ', '{', '}', ',']).filter(|name| !name.is_empty());
        let folder = names.next().unwrap_or_default();
        exports.extend(names.map(|name| ["ops", folder, name].map(String::from).to_vec()));
    }
    exports.into_iter().map(|path| (path[path.len() - 1].clone(), path)).collect()
}

/// Which modules import which of their siblings, themselves or through the modules within them.
fn sibling_imports(sources: &Sources) -> BTreeMap<ItemPath, BTreeSet<ItemPath>> {
    let (exports, mut imports) = (root_exports(sources), BTreeMap::<_, BTreeSet<_>>::new());
    for (module, source) in sources {
        for path in paths_in(source) {
            let ups = path.iter().take_while(|name| *name == "super").count();
            let target = match path.first().map(String::as_str) {
                Some("crate") => path[1..].to_vec(),
                Some("super") => [&module[..module.len() - ups], &path[ups..]].concat(),
                _ => continue,
            };
            let target = target.first().and_then(|name| exports.get(name)).unwrap_or(&target);
            let shared = module.iter().zip(target).take_while(|(own, other)| own == other).count();
            if let (Some(from), Some(to)) = (module.get(..=shared), target.get(..=shared))
                && sources.contains_key(to)
            {
                imports.entry(from.to_vec()).or_default().insert(to.to_vec());
            }
        }
    }
    imports
}

/// One cycle through each folder, or module at the top, that is in any.
fn cycles(sources: &Sources) -> Vec<String> {
    let imports = sibling_imports(sources);
    let is_folder = |module: &ItemPath| {
        sources.keys().any(|inner| {
            inner.len() > module.len()
                && inner.starts_with(module)
                && inner[module.len()] != "tests"
        })
    };
    let cycle_through = |start: &ItemPath| {
        let (mut trails, mut seen) = (vec![vec![start]], BTreeSet::new());
        while let Some(trail) = trails.pop() {
            for next in imports.get(trail[trail.len() - 1]).into_iter().flatten() {
                let longer = [&trail[..], &[next]].concat();
                if next == start {
                    return Some(
                        Vec::from_iter(longer.iter().map(|module| module.join("::"))).join(" -> "),
                    );
                }
                trails.extend(seen.insert(next).then_some(longer));
            }
        }
        None
    };
    imports
        .keys()
        .filter(|module| module.len() == 1 || is_folder(module))
        .filter_map(cycle_through)
        .collect()
}

fn library() -> Sources {
    let mut sources = Sources::new();
    read_sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut sources);
    sources
}

#[test]
fn folders_and_operations_import_in_no_cycle() {
    assert_eq!(cycles(&library()), [""; 0]);
}

#[test]
fn planted_cycles_are_found() {
    for (module, line, cycle) in [
        ("ops::gemm::dense", "use crate::ops::moe::Moe;", "ops::gemm -> ops::moe -> ops::gemm"),
        (
            "ops::quantize::job",
            "use crate::{Result, Gemm};",
            "ops::gemm -> ops::quantize -> ops::gemm",
        ),
        ("ops::sum", "fn f(_: super::einsum::Einsum) {}", "ops::einsum -> ops::sum -> ops::einsum"),
        (
            "ops::gemm::sm90::cost",
            "use super::super::{planner::GemmPlan};",
            "ops::gemm::sm90 -> ops::gemm::planner",
        ),
        ("jit::cache", "fn f() { crate::cuda::gpu::Gpu::count(); }", "cuda -> jit -> cuda"),
        (
            "tensor::check",
            "mod inner { use super::super::super::Format; }",
            "format -> tensor -> format",
        ),
        ("error", "use crate::DType;\nuse crate::Tensor;", "error -> tensor"),
    ] {
        let mut sources = library();
        *sources.get_mut(&Vec::from_iter(module.split("::").map(String::from))).unwrap() += line;
        let found = cycles(&sources);
        assert!(found.iter().any(|found| found.contains(cycle)), "{line}: {found:?}");
    }
}
