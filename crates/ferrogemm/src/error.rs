//! The one error type of the library.

use std::fmt::Display;

/// The result of every fallible call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. Arguments are checked before any work starts, so after
/// [`Error::InvalidArgument`] or [`Error::Unsupported`] the outputs are untouched.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong on any machine.
    #[error("{argument}: expected {expected}, got {found}")]
    InvalidArgument {
        /// The argument's name.
        argument: &'static str,
        /// What would have been accepted.
        expected: String,
        /// What came.
        found: String,
    },
    /// The call is well formed, but this library has no kernel for it on this device.
    #[error("{0}")]
    Unsupported(String),
    /// The driver, a GPU or NVRTC is missing. The message says what to install.
    #[error("{0}")]
    Unavailable(String),
    /// Host or device memory ran out.
    #[error("out of memory while allocating {bytes} bytes")]
    OutOfMemory {
        /// The size of the request.
        bytes: usize,
    },
    /// The compiler refused one of the library's kernels.
    #[error("compiling {kernel} failed:\n{log}")]
    Compile {
        /// The kernel's name.
        kernel: String,
        /// The compiler's output.
        log: String,
    },
    /// The CUDA driver reported a failure.
    #[error("{call} failed with error {code}: {message}")]
    Driver {
        /// The driver function.
        call: &'static str,
        /// Its `CUresult`.
        code: i32,
        /// The driver's description.
        message: String,
    },
}

impl Error {
    #[doc(hidden)]
    #[cold]
    pub fn invalid(argument: &'static str, expected: impl Display, found: impl Display) -> Self {
        Self::InvalidArgument { argument, expected: expected.to_string(), found: found.to_string() }
    }

    /// An operand in one of the library's formats, for which this operation has no kernel.
    #[cold]
    pub(crate) fn unsupported(argument: &str, taken: impl Display, found: impl Display) -> Self {
        Self::Unsupported(format!("{argument}: no kernel takes {found} here, only {taken}"))
    }
}
