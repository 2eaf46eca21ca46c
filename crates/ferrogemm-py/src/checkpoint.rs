//! A model's files, and the rules about its layers' names.

use std::path::PathBuf;

use ferrogemm_checkpoint::{Entry, Pattern, Role, Scales};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::error::{Failure, Result, catch_panic};

/// A name, a dtype, a shape, and for an FP8 weight the stored name and new shape of its scales.
type Description<'a> = (&'a str, &'a str, &'a [usize], Option<(&'a str, &'a [usize])>);

/// What `ferrogemm.load_checkpoint` reads from.
#[pyclass(frozen, module = "ferrogemm._native")]
pub struct Checkpoint(ferrogemm_checkpoint::Checkpoint);

#[pymethods]
impl Checkpoint {
    /// Opens a folder, or some shards.
    #[new]
    #[pyo3(signature = (paths, /))]
    fn new(py: Python<'_>, paths: Vec<PathBuf>) -> Result<Self> {
        let open = || match &paths[..] {
            [path] => ferrogemm_checkpoint::Checkpoint::open(path),
            files => ferrogemm_checkpoint::Checkpoint::from_files(files),
        };
        catch_panic(|| Ok(Self(py.detach(open)?)))
    }

    #[staticmethod]
    #[pyo3(signature = (text, /))]
    fn is_known_scheme(text: &str) -> bool {
        ferrogemm_checkpoint::is_known_scheme(text)
    }

    fn entries(&self) -> Vec<Description<'_>> {
        let describe = |entry| {
            let scales = Entry::scales(entry).map(|scales| (scales.stored_name(), scales.shape()));
            (entry.name(), entry.dtype(), entry.shape(), scales)
        };
        self.0.entries().map(describe).collect()
    }

    #[pyo3(signature = (name, /))]
    fn read<'py>(&self, py: Python<'py>, name: &str) -> Result<Bound<'py, PyByteArray>> {
        let entry = self.0.get(name).ok_or_else(|| Failure::invalid("name", "an entry", name))?;
        Ok(PyByteArray::new_with(py, entry.bytes(), |bytes| {
            Ok(py.detach(|| entry.read_into(bytes)).map_err(Failure::from)?)
        })?)
    }

    #[pyo3(signature = (name, /))]
    fn read_scales<'py>(&self, py: Python<'py>, name: &str) -> Result<Bound<'py, PyByteArray>> {
        let scales = self.0.get(name).and_then(Entry::scales);
        let scales = scales.ok_or_else(|| Failure::invalid("name", "an FP8 weight", name))?;
        let numbers = catch_panic(|| Ok(py.detach(|| Scales::read(scales))?))?;
        Ok(PyByteArray::new(py, &Vec::from_iter(numbers.into_iter().flat_map(f32::to_ne_bytes))))
    }
}

/// Picks layers as `ferrogemm quantize --skip` does.
#[pyclass(frozen, module = "ferrogemm._native")]
pub struct LayerPattern(Pattern);

#[pymethods]
impl LayerPattern {
    #[new]
    #[pyo3(signature = (text, /))]
    fn new(text: &str) -> Result<Self> {
        text.parse().map(Self).map_err(|found| Failure::invalid("overrides", "patterns", found))
    }

    /// Why a linear layer of this name and shape is left alone where no pattern picks it.
    #[staticmethod]
    #[pyo3(signature = (module, rows, cols, /))]
    fn role(module: &str, rows: usize, cols: usize) -> Option<&'static str> {
        Role::of(module, [rows, cols]).map(Role::name)
    }

    #[pyo3(signature = (module, /))]
    fn matches(&self, module: &str) -> bool {
        self.0.matches(module)
    }
}
