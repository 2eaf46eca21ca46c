//! `ferrogemm.Settings`.

use pyo3::prelude::*;

use crate::call::{Object, scalar};
use crate::error::{Failure, Result};

/// Choices for the calls that are given this object as `settings=`. The CPU ignores them.
///
/// `sm_limit` is the most multiprocessors that a GEMM may occupy. With `dependent_launch`, a
/// kernel may start up while the one before it finishes; it never touches data early.
#[pyclass(module = "ferrogemm", frozen, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct Settings(ferrogemm::Settings);

#[pymethods]
impl Settings {
    #[new]
    #[pyo3(signature = (*, sm_limit=None, dependent_launch=None))]
    #[pyo3(text_signature = "(*, sm_limit=None, dependent_launch=True)")]
    fn new(sm_limit: Option<&Object<'_>>, dependent_launch: Option<&Object<'_>>) -> Result<Self> {
        let mut settings = ferrogemm::Settings::default();
        if let Some(limit) = scalar::<i64>("sm_limit", sm_limit, "an int or None")? {
            if limit < 1 {
                return Err(Failure::invalid("sm_limit", "1 or more", limit));
            }
            settings.sm_limit = Some(limit.try_into().unwrap_or(u32::MAX));
        }
        if let Some(enabled) = scalar("dependent_launch", dependent_launch, "a bool")? {
            settings.dependent_launch = enabled;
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

    /// Lets `copy` and `pickle` rebuild the object, and so any module that holds one.
    fn __getnewargs_ex__<'py>(&self, py: Python<'py>) -> PyResult<(Object<'py>, Object<'py>)> {
        let keywords = pyo3::types::PyDict::new(py);
        keywords.set_item("sm_limit", self.0.sm_limit)?;
        keywords.set_item("dependent_launch", self.0.dependent_launch)?;
        Ok((pyo3::types::PyTuple::empty(py).into_any(), keywords.into_any()))
    }

    fn __repr__(&self) -> String {
        let limit = self.0.sm_limit.map_or("None".into(), |limit| limit.to_string());
        let dependent = if self.0.dependent_launch { "True" } else { "False" };
        format!("Settings(sm_limit={limit}, dependent_launch={dependent})")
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
}
