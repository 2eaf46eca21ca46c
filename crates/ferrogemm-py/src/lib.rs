//! `ferrogemm._native`: tensors in, errors out.
//!
//! An operation is one file in `ops/`. It reads its arguments through a [`call::Call`], which then
//! runs it, and has its types in `python/ferrogemm/_native.pyi`.

mod ahead;
mod arrays;
mod call;
mod checkpoint;
mod command;
mod deep_gemm;
mod dlpack;
mod dtypes;
mod error;
mod format;
mod layout;
mod ops;
mod options;
mod settings;
mod torch;
mod wheels;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::ahead::Backlog;
    #[pymodule_export]
    use crate::checkpoint::{Checkpoint, LayerPattern};
    #[pymodule_export]
    use crate::command::{compile_count, run_command};
    #[pymodule_export]
    use crate::format::Format;
    #[pymodule_export]
    use crate::layout::stored_layout;
    #[pymodule_export]
    use crate::settings::Settings;

    #[pymodule_export]
    const LOGITS_ROW_STEP: usize = crate::deep_gemm::LOGITS_ROW_STEP;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn add_operations(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::ops::register(module)
    }
}
