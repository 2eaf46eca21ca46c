//! Shared libraries that are loaded at run time, and tables of their functions.

mod libcuda;

pub use libcuda::driver_version;
pub(crate) use libcuda::libcuda;

/// Defines a struct of function pointers, each of which returns a status code. Its `resolve`
/// fails with the name of the first symbol that the library lacks.
macro_rules! symbol_table {
    ($(#[$meta:meta])* $visibility:vis struct $table:ident {
        $(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*
    }) => {
        $(#[$meta])*
        #[allow(non_snake_case)]
        $visibility struct $table {
            $(pub $name: unsafe extern "C" fn($($argument: $type),*) -> std::ffi::c_int),*
        }

        impl $table {
            /// # Safety
            /// The library must define these names with these signatures, and outlive the table.
            pub unsafe fn resolve(
                library: &libloading::Library,
            ) -> std::result::Result<Self, &'static str> {
                Ok(Self {$(
                    // SAFETY: passed on from the caller.
                    $name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| stringify!($name))?
                ),*})
            }
        }
    };
}

pub(crate) use symbol_table;

/// The system loader's own words for a failure.
pub(crate) fn loader_message(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}
