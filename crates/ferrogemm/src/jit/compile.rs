//! Turns a kernel's description into a request to the compiler.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::deadline::within_deadline;
use super::entry::Key;
use super::environment::{Topic, Wish, compile_timeout};
use super::nvcc::{Nvcc, nvcc};
use super::nvrtc::{Nvrtc, Request};
use super::{Artifact, BuildOptions, DiskCache, HEADERS, KernelSpec, nvrtc};
use crate::Result;

/// The one option that nvcc lacks.
pub(super) const DEVICE_BY_DEFAULT: &str = "--device-as-default-execution-space";

static COMPILES: AtomicU64 = AtomicU64::new(0);

/// How often this process has run the compiler.
pub fn compile_count() -> u64 {
    COMPILES.load(Ordering::Relaxed)
}

/// Kernels that the disk cache did not take. One that was compiled ahead must last until its call.
fn unstored() -> MutexGuard<'static, BTreeMap<[u8; 32], Artifact>> {
    static UNSTORED: Mutex<BTreeMap<[u8; 32], Artifact>> = Mutex::new(BTreeMap::new());
    UNSTORED.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy)]
enum Compiler {
    Nvrtc(&'static Nvrtc),
    Nvcc(&'static Nvcc),
}

impl Compiler {
    /// The compilers that may serve a request, best first. There is at least one.
    fn all(request: &Request) -> Result<Vec<Self>> {
        let (nvrtc, nvcc) =
            (|| nvrtc(Some(request.capability)).map(Self::Nvrtc), || nvcc().map(Self::Nvcc));
        Ok(match Wish::current()? {
            _ if request.ptx_only => vec![nvrtc()?],
            Wish::Nvrtc => vec![nvrtc()?],
            Wish::Nvcc => vec![nvcc()?],
            Wish::NvccIfItWorks => match nvcc() {
                Ok(nvcc) => [nvcc].into_iter().chain(nvrtc()).collect(),
                Err(_) => vec![nvrtc()?],
            },
        })
    }

    fn key(self, request: &Request) -> Key {
        match self {
            Self::Nvrtc(nvrtc) => Key::new(request, &nvrtc.identity),
            Self::Nvcc(nvcc) => Key::new(request, &nvcc.identity),
        }
    }

    fn compile_and_store(self, request: &Request) -> Result<Artifact> {
        log::debug!("compiling {}", request.name);
        if let Self::Nvrtc(nvrtc) = self {
            nvrtc.start(request);
        }
        COMPILES.fetch_add(1, Ordering::Relaxed);
        Topic::Sources.print(format_args!("compiling\n{}", request.source));
        let artifact = match self {
            Self::Nvrtc(nvrtc) => nvrtc.compile(request),
            Self::Nvcc(nvcc) => nvcc.compile(request),
        }?;
        Topic::Reports.print(&artifact.log);
        let stored = DiskCache::current().map(|cache| cache.store(&self.key(request), &artifact));
        if let Some(Err(error)) = &stored {
            log::warn!("could not cache {}: {error}", request.name);
        }
        if !matches!(stored, Some(Ok(()))) {
            unstored().insert(*self.key(request).0.as_bytes(), artifact.clone());
        }
        Ok(artifact)
    }
}

/// Gets NVRTC's first compile over with. On another thread, that would undo any signal handler that
/// the program sets meanwhile. A missing compiler is left for a real compile to report.
pub(crate) fn start_compiler(capability: (u32, u32), options: BuildOptions) {
    let request = request("nothing".into(), String::new(), capability, options);
    for compiler in Compiler::all(&request).into_iter().flatten() {
        if let Compiler::Nvrtc(nvrtc) = compiler {
            nvrtc.start(&request);
        }
    }
}

/// The nvcc that a compile would try first, or `None` if it would use NVRTC.
pub fn wanted_nvcc() -> Result<Option<&'static Nvcc>> {
    match Wish::current()? {
        Wish::Nvrtc => Ok(None),
        Wish::Nvcc => nvcc().map(Some),
        Wish::NvccIfItWorks => Ok(nvcc().ok()),
    }
}

fn find_cached(request: &Request, compilers: &[Compiler]) -> Option<Artifact> {
    let cache = DiskCache::current()?;
    compilers.iter().find_map(|compiler| cache.load(&compiler.key(request)))
}

/// Whether [`compile`] would find the kernel on disk.
pub fn is_cached(
    kernel: &impl KernelSpec,
    capability: (u32, u32),
    options: BuildOptions,
) -> Result<bool> {
    let request = request(kernel.name(), kernel.source(), capability, options);
    Ok(find_cached(&request, &Compiler::all(&request)?).is_some())
}

/// Compiles a kernel for GPUs of one compute capability, unless the disk cache has it. No GPU is needed.
pub fn compile(
    kernel: &impl KernelSpec,
    capability: (u32, u32),
    options: BuildOptions,
) -> Result<Artifact> {
    let request = request(kernel.name(), kernel.source(), capability, options);
    within_deadline(compile_timeout()?, request, find_or_compile)
}

fn find_or_compile(request: &Request) -> Result<Artifact> {
    let compilers = Compiler::all(request)?;
    Topic::Kernels.print(format_args!("using {}", request.name));
    let in_memory =
        |compiler: &Compiler| unstored().get(compiler.key(request).0.as_bytes()).cloned();
    if let Some(artifact) =
        find_cached(request, &compilers).or_else(|| compilers.iter().find_map(in_memory))
    {
        return Ok(artifact);
    }
    compilers[0].compile_and_store(request).or_else(|error| {
        let Some(fallback) = compilers.get(1) else { return Err(error) };
        log::warn!("falling back on NVRTC: {error}");
        Topic::Commands.print(format_args!("falling back on NVRTC: {error}"));
        fallback.compile_and_store(request)
    })
}

pub(super) fn request(
    name: String,
    source: String,
    capability: (u32, u32),
    build: BuildOptions,
) -> Request {
    let (major, minor) = capability;
    // From Hopper on, tensor-core instructions need the target that is tied to one architecture.
    let architecture = format!("{major}{minor}{}", if major >= 9 { "a" } else { "" });
    let mut options = vec!["--std=c++20".to_owned(), DEVICE_BY_DEFAULT.into()];
    options.extend(if build.ptx_only {
        [format!("--gpu-architecture=compute_{architecture}"), "--generate-line-info".into()]
    } else {
        [format!("--gpu-architecture=sm_{architecture}"), "--ptxas-options=-v".into()]
    });
    if build.bounded_waits {
        options.push("--define-macro=FERROGEMM_BOUNDED_WAITS".into());
    }
    if let Some((major, minor)) = build.instructions_of {
        options.push(format!("--define-macro=FERROGEMM_ARCH={major}{minor}0"));
    }
    let headers = included_headers(&source, HEADERS);
    Request { name, source, headers, options, capability, ptx_only: build.ptx_only }
}

/// The headers that `source` reaches. The compiler sees no others, so none can be missing from
/// a cache key.
pub(super) fn included_headers<'a>(
    source: &str,
    all: &[(&'a str, &'a str)],
) -> Vec<(&'a str, &'a str)> {
    let mut reached = Vec::new();
    let mut unread = vec![source];
    while let Some(text) = unread.pop() {
        for name in text.lines().filter_map(included_name) {
            if let Some(header) = all.iter().find(|header| header.0 == name)
                && !reached.contains(header)
            {
                reached.push(*header);
                unread.push(header.1);
            }
        }
    }
    reached
}

fn included_name(line: &str) -> Option<&str> {
    let directive = line.trim_start().strip_prefix('#')?.trim_start().strip_prefix("include")?;
    directive.split(['"', '<', '>']).nth(1)
}
