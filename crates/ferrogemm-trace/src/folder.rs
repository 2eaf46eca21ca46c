//! Loads a whole folder, and checks its records against each other.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::blob::{self, BlobError};
use crate::field::{Field, read_document};
use crate::files::{self, Fragment, about, path_step};
use crate::findings::{Findings, Place};
use crate::schema::{Definition, Input, Solution, Trace, Workload};

const LARGEST_TENSOR_BYTES: u64 = 1 << 40;
/// Axes, and the axes of all tensors together, that a definition or a workload may name.
const MOST_NAMES: usize = 1024;

/// The sound records. Those with a fault are left out, and noted in `findings`.
#[derive(Default)]
pub struct Folder {
    pub root: PathBuf,
    pub definitions: BTreeMap<String, Definition>,
    pub solutions: BTreeMap<String, (Place, Solution)>,
    /// By the name of their definition.
    pub workloads: HashMap<String, Vec<Workload>>,
    pub traces: Vec<Trace>,
    pub fragments: Vec<Fragment>,
    pub findings: Findings,
}

impl Folder {
    /// Reads the definitions and the solutions.
    pub fn open(root: &Path) -> Result<Self> {
        fs::read_dir(root).map_err(about(root))?;
        let parts = ["definitions", "solutions", "workloads", "traces"];
        if !parts.iter().any(|part| root.join(part).is_dir()) {
            let parts = parts.join(", ");
            return Err(format!("{} has none of the folders {parts}", root.display()).into());
        }
        let mut folder = Self { root: root.into(), ..Self::default() };
        for file in folder.files("definitions", "json") {
            folder.add_definition(&file);
        }
        for file in folder.files("solutions", "json") {
            folder.add_solution(&file);
        }
        Ok(folder)
    }

    /// Also reads the workloads and the traces.
    pub fn open_whole(root: &Path) -> Result<Self> {
        let mut folder = Self::open(root)?;
        folder.add_workloads();
        folder.add_traces();
        Ok(folder)
    }

    fn files(&self, part: &str, extension: &str) -> Vec<Place> {
        let paths = files::find(&self.root.join(part), &[extension], &self.findings);
        paths.iter().map(|path| Place::file(path)).collect()
    }

    fn add_definition(&mut self, file: &Place) -> Option<()> {
        let node = files::read_json(file, &self.findings)?;
        let definition = read_document(&node, file, &self.findings, Definition::read)?;
        if let Some(first) = self.definitions.get(&definition.name) {
            return self.findings.fault(&definition.place, also_used(&first.place));
        }
        let named: usize = definition.tensors().map(|t| 1 + t.shape.iter().flatten().count()).sum();
        if named + definition.axes.len() > MOST_NAMES {
            return self.findings.fault(file, too_many_names());
        }
        self.definitions.insert(definition.name.clone(), definition);
        Some(())
    }

    fn add_solution(&mut self, file: &Place) -> Option<()> {
        let node = files::read_json(file, &self.findings)?;
        let solution = read_document(&node, file, &self.findings, |field| {
            let solution = Solution::read(field)?;
            self.definition_of(field, &solution.definition);
            match self.solutions.get(&solution.name) {
                Some((first, _)) => field.get("name")?.fault(also_used(first)),
                None => Some(solution),
            }
        })?;
        self.solutions.insert(solution.name.clone(), (file.clone(), solution));
        Some(())
    }

    /// flashinfer-bench loads records whose definition is elsewhere, so that is no fault.
    fn definition_of(&self, record: &Field, name: &str) -> Option<&Definition> {
        let definition = self.definitions.get(name);
        if definition.is_none() {
            record.get("definition")?.warn(format!("the folder has no sound definition `{name}`"));
        }
        definition
    }

    fn add_workloads(&mut self) {
        let (mut workloads, mut seen) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
        let mut read = |field: &Field| {
            let (name, workload) = Trace::read_workload(field)?;
            self.check_workload(self.definition_of(field, &name)?, &workload)?;
            if !seen.insert((name.clone(), workload.uuid.clone())) {
                self.findings.warn(&workload.place.child("uuid"), "repeats, so only one is run");
                return None;
            }
            Some((name, workload))
        };
        for file in self.files("workloads", "jsonl") {
            let fragment = files::read_json_lines(&file, &self.findings, |node| {
                if let Some((name, found)) = read_document(node, &file, &self.findings, &mut read) {
                    workloads.entry(name).or_default().push(found);
                }
            });
            if let Some(fragment) = fragment {
                self.findings.fault::<()>(&fragment.place, "not valid JSON: the line is cut short");
            }
        }
        self.workloads = workloads;
    }

    fn add_traces(&mut self) {
        for file in self.files("traces", "jsonl") {
            let fragment = files::read_json_lines(&file, &self.findings, |node| {
                self.traces.extend(read_document(node, &file, &self.findings, Trace::read));
            });
            if let Some(fragment) = fragment {
                let message = "the line is cut short. `trace run` sets it aside";
                self.findings.warn(&fragment.place, message);
                self.fragments.push(fragment);
            }
        }
    }

    fn check_workload(&self, definition: &Definition, workload: &Workload) -> Option<()> {
        let findings = &self.findings;
        if workload.axes.len() + workload.inputs.len() > MOST_NAMES {
            return findings.fault(&workload.place, too_many_names());
        }
        let [axes, inputs] = ["axes", "inputs"].map(|key| workload.place.child(key));
        for (axis, size) in &workload.axes {
            match definition.axes.get(axis) {
                None => findings.warn(&axes.child(axis), "is no axis of the definition"),
                Some(Some(fixed)) if fixed != size => {
                    findings.warn(&axes.child(axis), format!("the definition fixes it at {fixed}"));
                }
                _ => {}
            }
        }
        for (name, _) in &workload.inputs {
            if !definition.inputs.iter().any(|input| input.name == *name) {
                findings.warn(&inputs.child(name), "is no input of the definition");
            }
        }
        let mut missing = HashSet::new();
        for axis in definition.tensors().flat_map(|tensor| tensor.shape.iter().flatten()) {
            if workload.size(definition, axis).is_none() && missing.insert(axis) {
                findings.fault::<()>(&axes.child(axis), "is missing");
            }
        }
        missing.is_empty().then_some(())?;
        for tensor in definition.tensors() {
            let shape = workload.shape(definition, tensor);
            let bytes = tensor.dtype.bytes(&shape);
            if bytes > LARGEST_TENSOR_BYTES {
                return findings.fault(&axes, format!("`{}` would exceed 1 TiB", tensor.name));
            }
        }
        Some(())
    }

    /// Reads the header of each file that a workload names.
    pub fn check_blobs(&self) {
        for definition in self.definitions.values() {
            let mut absent = Vec::new();
            for workload in self.workloads_of(definition) {
                let mut first_absent = None;
                for input in &definition.inputs {
                    let Input::Stored { path, key } = workload.input(&input.name) else { continue };
                    let shape = workload.shape(definition, input);
                    let Err(error) = blob::locate(&self.root.join(path), key, input.dtype, &shape)
                    else {
                        continue;
                    };
                    let place = workload.place.child("inputs").child(&input.name).child("path");
                    let message = format!("{path} {error}");
                    match error {
                        BlobError::Absent(_) => _ = first_absent.get_or_insert((place, message)),
                        BlobError::Unsound(_) => _ = self.findings.fault::<()>(&place, message),
                    }
                }
                absent.extend(first_absent);
            }
            if let Some((place, message)) = absent.first() {
                let all = crate::count(absent.len(), "workload");
                self.findings.warn(place, format!("{message}. In all, {all} cannot run"));
            }
        }
    }

    pub fn workloads_of(&self, definition: &Definition) -> &[Workload] {
        self.workloads.get(&definition.name).map_or(&[], Vec::as_slice)
    }

    /// The newest trace of each solution, on each workload and kind of hardware.
    pub fn newest_traces(&self) -> Vec<&Trace> {
        let (mut newest, mut indices) = (Vec::<&Trace>::new(), HashMap::new());
        for trace in &self.traces {
            let hardware = &trace.evaluation.environment.hardware;
            let key = (&trace.definition, &trace.solution, &trace.workload.uuid, hardware);
            let index = *indices.entry(key).or_insert(newest.len());
            let Some(old) = newest.get_mut(index) else {
                newest.push(trace);
                continue;
            };
            // Within a file the order is surer than timestamps, which may lack a time zone.
            if old.workload.place.file == trace.workload.place.file
                || old.evaluation.timestamp <= trace.evaluation.timestamp
            {
                *old = trace;
            }
        }
        newest
    }

    /// The file that holds this solution or an earlier form of it, or else the usual place.
    pub fn solution_path(&self, solution: &Solution) -> std::result::Result<PathBuf, String> {
        let definition = (self.definitions.get(&solution.definition)).ok_or_else(|| {
            format!("{} has no sound definition `{}`", self.root.display(), solution.definition)
        })?;
        match self.solutions.get(&solution.name) {
            Some((place, old)) if old.definition != solution.definition => {
                Err(format!("`{}` {}, for another definition", solution.name, also_used(place)))
            }
            Some((place, old)) if old.author != solution.author => {
                Err(format!("`{}` {}, by another author", solution.name, also_used(place)))
            }
            Some((place, _)) => Ok(place.file.to_path_buf()),
            None => {
                let steps = [&solution.author, &definition.op_type, &definition.name];
                let below: PathBuf = steps.iter().map(|step| path_step(step)).collect();
                Ok(self.root.join("solutions").join(below).join(solution_file_name(solution)))
            }
        }
    }
}

fn also_used(first: &Place) -> String {
    format!("is also used in {first}")
}

fn too_many_names() -> String {
    format!("names more than {MOST_NAMES} axes and tensors")
}

pub fn solution_file_name(solution: &Solution) -> String {
    path_step(&solution.name) + ".json"
}

/// The text of a solution's file, if `path` may take it: nothing but an earlier form is replaced.
pub fn solution_text(solution: &Solution, path: &Path) -> std::result::Result<String, String> {
    let (file, unheeded) = (Place::file(path), Findings::default());
    let old = files::read_json(&file, &unheeded)
        .and_then(|node| read_document(&node, &file, &unheeded, Solution::read));
    let Solution { name, definition, author, .. } = solution;
    let is_earlier_form =
        |old: Solution| [&old.name, &old.definition, &old.author] == [name, definition, author];
    if path.exists() && !old.is_some_and(is_earlier_form) {
        let wanted = format!("`{name}` for `{definition}` by `{author}`");
        return Err(format!("{file} holds something other than the solution {wanted}"));
    }
    let text = format!("{:#}\n", solution.to_json());
    if text.len() as u64 > files::LARGEST_DOCUMENT {
        return Err(format!("{file} would be larger than {} MiB", files::LARGEST_DOCUMENT >> 20));
    }
    Ok(text)
}
