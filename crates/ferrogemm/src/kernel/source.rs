//! Prints the few lines that turn a header under `kernels/` into one kernel.

use std::fmt::Display;

use crate::DType;
use crate::jit::{KernelField, entry_point};

/// Named `u32`s, or `bool`s.
pub(crate) type Constants<'a> = [(&'a str, &'a dyn Display)];

/// A translation unit, in the order of the calls.
pub(crate) struct Source(String);

impl Source {
    pub fn new() -> Self {
        Self(String::new()).include("common/types")
    }

    pub fn declare<T: KernelField>(mut self) -> Self {
        T::declare(&mut self.0);
        self
    }

    pub fn include(self, header: &str) -> Self {
        Self(self.0 + &format!("#include \"{header}.cuh\"\n\n"))
    }

    /// A struct of type aliases, constants and further `members`.
    pub fn config(
        mut self,
        name: &str,
        types: &[(&str, Option<DType>)],
        constants: &Constants<'_>,
        members: &str,
    ) -> Self {
        self.0 += &format!("struct {name} {{\n");
        for (alias, dtype) in types {
            self.0 += &format!("    using {alias} = {};\n", dtype.map_or("Absent", DType::name));
        }
        for (constant, value) in constants {
            self.0 += &format!("    static constexpr u32 {constant} = {value};\n");
        }
        Self(self.0 + members + "};\n\n")
    }

    /// Ends with the entry point `name`, which runs `body`.
    pub fn finish(self, name: &str, threads: u32, blocks_per_sm: u32, body: &str) -> String {
        self.0 + &entry_point(name, threads, blocks_per_sm, body)
    }
}

/// Members of a configuration that name, for each role, the class template that fills it.
pub(crate) fn member_templates(parts: &[(&str, &str)]) -> String {
    let member =
        |(role, part): &(_, _)| format!("    template <class Self> using {role} = {part}<Self>;\n");
    parts.iter().map(member).collect()
}
