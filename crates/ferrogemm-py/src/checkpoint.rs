//! A model's files, and the rules about its layers' names.

use std::ffi::OsStr;
use std::path::PathBuf;

use ferrogemm_checkpoint::{Entry, Pattern, Role};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::error::{Failure, Result, catch_panic};
use crate::format::Format;

/// A name, then the fields of `Entry` in `_models/checkpoint.py`.
type Description<'a> = (&'a str, &'a str, Vec<usize>, Option<Format>, Vec<&'a str>, &'a OsStr);
type Bytes<'py> = Bound<'py, PyByteArray>;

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

    fn entries<'a>(&'a self) -> Vec<Description<'a>> {
        let describe = |entry: &'a Entry| {
            let (format, path) = (entry.format().map(Format), entry.path().as_os_str());
            (entry.name(), entry.dtype(), entry.weight_shape(), format, entry.stored_names(), path)
        };
        self.0.entries().map(describe).collect()
    }

    #[pyo3(signature = (name, /))]
    fn read<'py>(&self, py: Python<'py>, name: &str) -> Result<Bytes<'py>> {
        let entry = self.entry(name)?;
        Ok(PyByteArray::new_with(py, entry.bytes(), |bytes| {
            Ok(catch_panic(|| Ok(py.detach(|| entry.read_into(bytes))?))?)
        })?)
    }

    /// The scales of a quantized weight, then any tensor scale or zero points.
    #[pyo3(signature = (name, /))]
    fn read_scaling<'py>(&self, py: Python<'py>, name: &str) -> Result<Vec<Bytes<'py>>> {
        let entry = self.entry(name)?;
        let scaling = catch_panic(|| Ok(py.detach(|| entry.read_scaling())?))?;
        let factors = (scaling.tensor_scale)
            .map(|factors| factors.into_iter().flat_map(f32::to_ne_bytes).collect());
        let parts = [Some(scaling.scales), factors, scaling.zero_points].into_iter().flatten();
        Ok(parts.map(|bytes| PyByteArray::new(py, &bytes)).collect())
    }
}

impl Checkpoint {
    fn entry(&self, name: &str) -> Result<&Entry> {
        self.0.get(name).ok_or_else(|| Failure::invalid("name", "an entry", name))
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
