//! NVRTC from NVIDIA's wheels.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// Lets the library look for the wheels wherever this interpreter finds packages.
pub fn offer(py: Python<'_>) -> PyResult<()> {
    static OFFERED: PyOnceLock<()> = PyOnceLock::new();
    let offered = OFFERED.get_or_try_init(py, || {
        let entries = py.import("sys")?.getattr("path")?.try_iter()?;
        let folders = entries.filter_map(|entry| entry.ok()?.extract::<PathBuf>().ok());
        ferrogemm::internals::add_nvrtc_folders(folders);
        Ok(())
    });
    offered.copied()
}
