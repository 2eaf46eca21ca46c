//! `ferrogemm.Settings`.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::call::Object;
use crate::error::{Failure, Result};
use crate::options::{flag, scalar};

/// Choices for the calls that are given this object as `settings=`.
///
/// `sm_limit` is the most multiprocessors that a GEMM may occupy. With `dependent_launch`, a
/// kernel may start up while the one before it finishes (PDL); it never touches data early.
/// `batch_invariant` makes a row's bits independent of the other rows and of `sm_limit`. With
/// `compile_only`, a GPU call loads its kernels but launches none. `portable` takes the kernels
/// that run on every card from Ampere on, even where there are tuned ones. `fast_accumulation` trades
/// precision for speed in FP8 products whose scales are constant along K, on Hopper.
#[pyclass(module = "ferrogemm", frozen, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct Settings(ferrogemm::Settings);

#[pymethods]
impl Settings {
    #[new]
    #[pyo3(signature = (*, sm_limit=None, dependent_launch=None, batch_invariant=None, compile_only=None, portable=None, fast_accumulation=None))]
    #[pyo3(
        text_signature = "(*, sm_limit=None, dependent_launch=True, batch_invariant=False, compile_only=False, portable=False, fast_accumulation=False)"
    )]
    fn new(
        sm_limit: Option<&Object<'_>>,
        dependent_launch: Option<&Object<'_>>,
        batch_invariant: Option<&Object<'_>>,
        compile_only: Option<&Object<'_>>,
        portable: Option<&Object<'_>>,
        fast_accumulation: Option<&Object<'_>>,
    ) -> Result<Self> {
        let mut settings = ferrogemm::Settings::default();
        if let Some(limit) = scalar::<i64>("sm_limit", sm_limit, "an int or None")? {
            if limit < 1 {
                return Err(Failure::invalid("sm_limit", "1 or more", limit));
            }
            settings.sm_limit = Some(limit.try_into().unwrap_or(u32::MAX));
        }
        for (name, given, switch) in [
            ("dependent_launch", dependent_launch, &mut settings.dependent_launch),
            ("batch_invariant", batch_invariant, &mut settings.batch_invariant),
            ("compile_only", compile_only, &mut settings.compile_only),
            ("portable", portable, &mut settings.portable),
            ("fast_accumulation", fast_accumulation, &mut settings.fast_accumulation),
        ] {
            *switch = flag(name, given)?.unwrap_or(*switch);
        }
        Ok(Self(settings))
    }

    #[getter]
    fn sm_limit(&self) -> Option<u32> {
        self.0.sm_limit
    }

    #[getter]
    fn dependent_launch(&self) -> bool {
        self.0.dependent_launch
    }

    #[getter]
    fn batch_invariant(&self) -> bool {
        self.0.batch_invariant
    }

    #[getter]
    fn compile_only(&self) -> bool {
        self.0.compile_only
    }

    #[getter]
    fn portable(&self) -> bool {
        self.0.portable
    }

    #[getter]
    fn fast_accumulation(&self) -> bool {
        self.0.fast_accumulation
    }

    /// For tests and benchmarks: these settings, under which a GPU call takes the plan of this name
    /// or fails. Copies, pickles and compiled graphs do not keep the name.
    fn _forcing(&self, plan: &str) -> Self {
        let mut settings = self.0;
        settings.force(Some(plan));
        Self(settings)
    }

    /// Lets `copy` and `pickle` rebuild the object, and so any module that holds one.
    fn __getnewargs_ex__<'py>(&self, py: Python<'py>) -> PyResult<(Object<'py>, Object<'py>)> {
        Ok((PyTuple::empty(py).into_any(), self.fields(py)?.into_any()))
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let fields = self.fields(py)?.into_iter().map(|(name, value)| format!("{name}={value}"));
        Ok(format!("Settings({})", fields.collect::<Vec<_>>().join(", ")))
    }
}

impl Settings {
    /// Reads a call's `settings` argument.
    pub fn read(object: Option<&Object<'_>>) -> Result<ferrogemm::Settings> {
        let Some(object) = object else { return Ok(ferrogemm::Settings::default()) };
        match object.cast::<Self>() {
            Ok(settings) => Ok(settings.get().0),
            Err(_) => Err(Failure::wrong_class("settings", "a ferrogemm.Settings", object)),
        }
    }

    fn fields<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let fields = PyDict::new(py);
        fields.set_item("sm_limit", self.0.sm_limit)?;
        fields.set_item("dependent_launch", self.0.dependent_launch)?;
        fields.set_item("batch_invariant", self.0.batch_invariant)?;
        fields.set_item("compile_only", self.0.compile_only)?;
        fields.set_item("portable", self.0.portable)?;
        fields.set_item("fast_accumulation", self.0.fast_accumulation)?;
        Ok(fields)
    }
}
