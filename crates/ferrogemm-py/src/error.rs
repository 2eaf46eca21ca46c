//! Failures, and the Python exceptions that they become.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::prelude::*;

mod exceptions {
    use pyo3::import_exception;

    import_exception!(ferrogemm._errors, ArgumentTypeError);
    import_exception!(ferrogemm._errors, CheckpointError);
    import_exception!(ferrogemm._errors, CompileError);
    import_exception!(ferrogemm._errors, Error);
    import_exception!(ferrogemm._errors, InvalidArgumentError);
    import_exception!(ferrogemm._errors, OutOfMemoryError);
    import_exception!(ferrogemm._errors, UnavailableError);
    import_exception!(ferrogemm._errors, UnsupportedError);
}

pub type Result<T> = std::result::Result<T, Failure>;

/// An exception that `?` can make from the library's errors as well as from Python's.
pub struct Failure(PyErr);

impl Failure {
    #[cold]
    pub fn invalid(argument: &'static str, expected: impl Display, found: impl Display) -> Self {
        ferrogemm::Error::invalid(argument, expected, found).into()
    }

    #[cold]
    pub fn wrong_type(argument: &'static str, expected: impl Display, found: impl Display) -> Self {
        let message = ferrogemm::Error::invalid(argument, expected, found).to_string();
        Self(exceptions::ArgumentTypeError::new_err(message))
    }

    /// As [`Failure::wrong_type`], naming the class of the object that came.
    #[cold]
    pub fn wrong_class(argument: &'static str, expected: &str, found: &Bound<'_, PyAny>) -> Self {
        match found.get_type().name() {
            Ok(class) => Self::wrong_type(argument, expected, class),
            Err(error) => error.into(),
        }
    }

    /// The library's complaint about one value, under the name of the argument that it came from.
    #[cold]
    pub fn about(argument: &'static str, error: ferrogemm::Error) -> Self {
        match error {
            ferrogemm::Error::InvalidArgument { expected, found, .. } => {
                Self::invalid(argument, expected, found)
            }
            other => other.into(),
        }
    }

    /// Whether other arguments could have avoided it.
    pub fn blames_argument(&self, py: Python<'_>) -> bool {
        self.0.is_instance_of::<exceptions::InvalidArgumentError>(py)
            || self.0.is_instance_of::<exceptions::ArgumentTypeError>(py)
            || self.0.is_instance_of::<exceptions::UnsupportedError>(py)
    }

    #[cold]
    pub fn unsupported(argument: &str, what: impl Display) -> Self {
        ferrogemm::Error::Unsupported(format!("{argument}: no kernel takes {what}")).into()
    }
}

impl From<ferrogemm::Error> for Failure {
    #[cold]
    fn from(error: ferrogemm::Error) -> Self {
        use ferrogemm::Error::{Compile, InvalidArgument, OutOfMemory, Unavailable, Unsupported};
        let message = error.to_string();
        Self(match error {
            InvalidArgument { .. } => exceptions::InvalidArgumentError::new_err(message),
            Unsupported(_) => exceptions::UnsupportedError::new_err(message),
            Unavailable(_) => exceptions::UnavailableError::new_err(message),
            OutOfMemory { .. } => exceptions::OutOfMemoryError::new_err(message),
            Compile { .. } => exceptions::CompileError::new_err(message),
            _ => exceptions::Error::new_err(message),
        })
    }
}

impl From<ferrogemm_checkpoint::Error> for Failure {
    fn from(error: ferrogemm_checkpoint::Error) -> Self {
        Self(exceptions::CheckpointError::new_err(error.to_string()))
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

/// Turns a panic into a `ferrogemm.Error`. PyO3's own exception would slip past
/// `except Exception` and end a server.
pub fn catch_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str);
        let message = message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(exceptions::Error::new_err(format!("internal error in ferrogemm: {message}")).into())
    })
}
