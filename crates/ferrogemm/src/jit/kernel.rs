//! What goes into the compiler and what comes out.

use std::hash::Hash;

/// The files under `kernels/`, as pairs of include name and text.
pub const HEADERS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/headers.rs"));

/// Everything that changes a kernel's code, and nothing else.
pub trait KernelSpec: Clone + Eq + Hash + Send + Sync + 'static {
    /// The name of the `extern "C"` entry point, which profilers show.
    fn name(&self) -> String;

    /// A translation unit with that one entry point. It may include [`HEADERS`].
    fn source(&self) -> String;

    /// The most dynamic shared memory that a launch asks for.
    fn shared_bytes(&self) -> u32 {
        0
    }
}

/// An entry point that hands the struct `Parameters` to the device function `body`.
pub fn entry_point(name: &str, threads: u32, blocks_per_sm: u32, body: &str) -> String {
    format!(
        "extern \"C\" __global__ void __launch_bounds__({threads}, {blocks_per_sm})\n\
         {name}(const __grid_constant__ Parameters parameters) {{\n    {body}(parameters);\n}}\n"
    )
}

/// How to compile, apart from the architecture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct BuildOptions {
    /// Defines `FERROGEMM_BOUNDED_WAITS`: a barrier wait that lasts seconds traps, not hangs.
    pub bounded_waits: bool,
    /// Stops at PTX with source lines, for the simulator.
    pub ptx_only: bool,
    /// Defines `FERROGEMM_ARCH`: kernels keep to the instructions of this older capability.
    pub instructions_of: Option<(u32, u32)>,
}

/// One compiled kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Artifact {
    /// The entry point.
    pub name: String,
    /// Machine code. Empty under [`BuildOptions::ptx_only`].
    pub cubin: Vec<u8>,
    /// PTX. Empty unless [`BuildOptions::ptx_only`].
    pub ptx: String,
    /// The compiler's output, with the register and spill report.
    pub log: String,
}
