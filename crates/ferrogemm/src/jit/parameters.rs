//! Parameter structs that are defined once, in Rust, and printed for the kernel.

/// A value that can be, or be part of, a kernel's parameter.
pub trait KernelField {
    /// The type's name in kernel source.
    const CPP_NAME: &'static str;

    /// Writes the value over the start of `bytes`, leaving its padding alone.
    fn write(&self, bytes: &mut [u8]);

    /// Appends the C++ definitions of the type and its parts, unless `source` has them.
    fn declare(_source: &mut String) {}
}

macro_rules! scalar_fields {
    ($($scalar:ident),*) => {$(
        impl KernelField for $scalar {
            const CPP_NAME: &'static str = stringify!($scalar);

            fn write(&self, bytes: &mut [u8]) {
                bytes[..size_of::<Self>()].copy_from_slice(&self.to_le_bytes());
            }
        }
    )*};
}

scalar_fields!(i32, u32, i64, u64, f32);

/// Defines a `repr(C)` struct whose C++ twin asserts the same size and alignment.
macro_rules! kernel_struct {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default)]
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_meta])* pub $field: $type),*
        }

        impl $crate::jit::KernelField for $name {
            const CPP_NAME: &'static str = stringify!($name);

            fn write(&self, bytes: &mut [u8]) {
                $($crate::jit::KernelField::write(&self.$field, &mut bytes[std::mem::offset_of!(Self, $field)..]);)*
            }

            fn declare(source: &mut String) {
                use $crate::jit::KernelField;
                let opening = concat!("struct ", stringify!($name), " {\n");
                if source.contains(opening) {
                    return;
                }
                $(<$type as KernelField>::declare(source);)*
                *source += opening;
                $(*source += &format!("    {} {};\n", <$type as KernelField>::CPP_NAME, stringify!($field));)*
                *source += &format!(
                    "}};\nstatic_assert(sizeof({0}) == {1} && alignof({0}) == {2});\n\n",
                    stringify!($name),
                    size_of::<Self>(),
                    align_of::<Self>(),
                );
            }
        }
    };
}

pub(crate) use kernel_struct;
