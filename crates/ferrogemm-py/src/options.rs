//! Arguments that are plain Python values. Each reader gives `None` for one that was left out.

use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyFloat, PyInt};

use crate::arrays;
use crate::call::Object;
use crate::error::{Failure, Result};

/// Passes an option to a builder only if the caller gave it, so that its default lives there.
pub trait Given: Sized {
    #[inline(always)]
    fn given<T>(mut self, option: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        if let Some(value) = option {
            self = set(self, value);
        }
        self
    }
}

impl<Builder> Given for Builder {}

pub fn scalar<'py, T: FromPyObjectOwned<'py>>(
    name: &'static str,
    object: Option<&Object<'py>>,
    expected: &str,
) -> Result<Option<T>> {
    let Some(object) = object else { return Ok(None) };
    // A tensor would convert too, but by waiting for its device.
    let is_number = object.is_instance_of::<PyInt>() || object.is_instance_of::<PyFloat>();
    let is_array = !is_number && arrays::is_array(object)?;
    match (!is_array).then(|| object.extract::<T>().map_err(Into::<PyErr>::into)) {
        Some(Ok(value)) => Ok(Some(value)),
        Some(Err(error)) if error.is_instance_of::<PyOverflowError>(object.py()) => {
            Err(Failure::invalid(name, expected, "a number that is out of range"))
        }
        _ => Err(Failure::wrong_class(name, expected, object)),
    }
}

pub fn flag(name: &'static str, object: Option<&Object<'_>>) -> Result<Option<bool>> {
    scalar(name, object, "a bool")
}

pub fn float(name: &'static str, object: Option<&Object<'_>>) -> Result<Option<f32>> {
    scalar(name, object, "a float")
}

pub fn count(name: &'static str, object: Option<&Object<'_>>) -> Result<Option<usize>> {
    let value = scalar::<i64>(name, object, "an int")?;
    let to_count =
        |value| usize::try_from(value).map_err(|_| Failure::invalid(name, "0 or more", value));
    value.map(to_count).transpose()
}

/// What the string `object` stands for.
pub fn choice<T: Copy>(
    name: &'static str,
    object: &Object<'_>,
    choices: &[(&str, T)],
) -> Result<T> {
    let text = object.extract::<PyBackedStr>().ok();
    let chosen = choices.iter().find(|choice| text.as_deref() == Some(choice.0));
    chosen.map(|choice| choice.1).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|choice| format!("'{}'", choice.0)).collect();
        let (expected, found) = (format!("one of {}", names.join(", ")), format!("{object:?}"));
        match text {
            Some(_) => Failure::invalid(name, expected, found),
            None => Failure::wrong_type(name, expected, found),
        }
    })
}

/// The only one that was given of several named arguments.
pub fn one_of<T: Copy, const COUNT: usize>(
    arguments: [(&'static str, Option<T>); COUNT],
) -> Result<(&'static str, T)> {
    let given = || arguments.iter().filter_map(|&(name, value)| Some((name, value?)));
    match (given().next(), given().count()) {
        (Some(only), 1) => Ok(only),
        (_, count) => {
            let names = arguments.map(|(name, _)| name);
            Err(Failure::invalid(names[0], format!("exactly one of {}", names.join(", ")), count))
        }
    }
}

/// The `alignment` argument, which not every description of groups has.
pub fn group_alignment(alignment: Option<&Object<'_>>, applies: bool) -> Result<usize> {
    match count("alignment", alignment)? {
        Some(step) if !applies => {
            Err(Failure::invalid("alignment", "None for this description of groups", step))
        }
        step => Ok(step.unwrap_or(1)),
    }
}
