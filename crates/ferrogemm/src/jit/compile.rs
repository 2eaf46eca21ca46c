//! Turns a kernel's description into a request to the compiler.

use std::sync::atomic::{AtomicU64, Ordering};

use super::entry::Key;
use super::nvrtc::Request;
use super::{Artifact, BuildOptions, DiskCache, HEADERS, KernelSpec, nvrtc};
use crate::Result;

static COMPILES: AtomicU64 = AtomicU64::new(0);

/// How often this process has run the compiler.
pub fn compile_count() -> u64 {
    COMPILES.load(Ordering::Relaxed)
}

/// Compiles a kernel for GPUs of one compute capability, unless the disk cache has it. No GPU is needed.
pub fn compile(
    kernel: &impl KernelSpec,
    capability: (u32, u32),
    options: BuildOptions,
) -> Result<Artifact> {
    let request = request(kernel.name(), kernel.source(), capability, options);
    let nvrtc = nvrtc()?;
    let (cache, key) = (DiskCache::current(), Key::new(&request, &nvrtc.identity));
    if let Some(artifact) = cache.as_ref().and_then(|cache| cache.load(&key)) {
        return Ok(artifact);
    }
    log::debug!("compiling {}", request.name);
    COMPILES.fetch_add(1, Ordering::Relaxed);
    let artifact = nvrtc.compile(&request)?;
    if let Some(Err(error)) = cache.map(|cache| cache.store(&key, &artifact)) {
        log::warn!("could not cache {}: {error}", request.name);
    }
    Ok(artifact)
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
    let mut options = vec!["--std=c++20".to_owned(), "--device-as-default-execution-space".into()];
    options.extend(if build.ptx_only {
        [format!("--gpu-architecture=compute_{architecture}"), "--generate-line-info".into()]
    } else {
        [format!("--gpu-architecture=sm_{architecture}"), "--ptxas-options=-v".into()]
    });
    if build.bounded_waits {
        options.push("--define-macro=FERROGEMM_BOUNDED_WAITS".into());
    }
    let headers = included_headers(&source, HEADERS);
    Request { name, source, headers, options, ptx_only: build.ptx_only }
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
