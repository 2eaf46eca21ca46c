//! nvcc, the alternative to NVRTC.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::{env, fs, io};

use super::Artifact;
use super::compile::DEVICE_BY_DEFAULT;
use super::environment::{Topic, nvcc_path};
use super::nvrtc::Request;
use super::search::{check_version, toolkits};
use crate::dylib::driver_version;
use crate::{Error, Result};

const SOURCE_FILE: &str = "kernel.cu";
const CUBIN_FILE: &str = "kernel.cubin";

/// An nvcc that suits the driver.
pub struct Nvcc {
    /// The program.
    pub path: PathBuf,
    /// Major and minor version.
    pub version: (u32, u32),
    /// Tells releases apart in cache keys.
    pub(super) identity: String,
}

/// The process's nvcc. A failed search is made again by the next call.
pub fn nvcc() -> Result<&'static Nvcc> {
    static CHOSEN: OnceLock<Nvcc> = OnceLock::new();
    if let Some(nvcc) = CHOSEN.get() {
        return Ok(nvcc);
    }
    let path = nvcc_path().or_else(search).ok_or_else(|| {
        let advice = "Install the CUDA toolkit, or set FERROGEMM_NVCC to the program's path";
        Error::Unavailable(format!("nvcc was not found. {advice}."))
    })?;
    let found = Nvcc::probe(&path)
        .map_err(|reason| Error::Unavailable(format!("{path:?} is no usable nvcc: {reason}")))?;
    Ok(CHOSEN.get_or_init(|| found))
}

fn search() -> Option<PathBuf> {
    let search_path = env::var_os("PATH").unwrap_or_default();
    let folders = toolkits().map(|root| root.join("bin")).chain(env::split_paths(&search_path));
    // A relative entry would let whoever can write to the working folder choose the program.
    folders.map(|folder| folder.join("nvcc")).find(|file| file.is_absolute() && file.is_file())
}

impl Nvcc {
    fn probe(path: &Path) -> std::result::Result<Self, String> {
        // Compiling happens in another folder. A bare name is left to `PATH`.
        let is_bare = path.file_name() == Some(path.as_os_str());
        let path = if is_bare { Ok(path.into()) } else { std::path::absolute(path) };
        let path = path.map_err(|error| error.to_string())?;
        let output = Command::new(&path).arg("--version").stdin(Stdio::null()).output();
        let banner = output.map_err(|error| error.to_string())?.stdout;
        let banner = String::from_utf8_lossy(&banner);
        let (version, release) = read_release(&banner).ok_or("it does not give its version")?;
        check_version(version, driver_version().ok().map(|version| version.0))?;
        Ok(Self { path, version, identity: format!("nvcc {release}") })
    }

    pub(super) fn compile(&self, request: &Request) -> Result<Artifact> {
        let failure = |log| Error::Compile { kernel: request.name.clone(), log };
        let path = self.path.display();
        let artifact = self.run(request).map_err(|error| failure(format!("{path}: {error}")))?;
        if artifact.cubin.is_empty() {
            return Err(failure(format!("{}\n{path} made no machine code", artifact.log)));
        }
        Ok(artifact)
    }

    fn run(&self, request: &Request) -> io::Result<Artifact> {
        let scratch = tempfile::Builder::new().prefix("ferrogemm-").tempdir()?;
        let folder = scratch.path();
        for &(name, text) in request.headers.iter().chain([&(SOURCE_FILE, &*request.source)]) {
            let file = folder.join(name);
            fs::create_dir_all(file.parent().unwrap_or(folder))?;
            fs::write(file, text)?;
        }
        // nvcc hands its arguments to a shell, so they hold none of the user's paths.
        let mut command = Command::new(&self.path);
        command.args(request.options.iter().filter(|option| *option != DEVICE_BY_DEFAULT));
        command.args(["--expt-relaxed-constexpr", "--include-path=.", "--cubin", SOURCE_FILE]);
        command.args(["--output-file", CUBIN_FILE]);
        Topic::Commands.print(format_args!("{command:?}"));
        // These would change the output without changing its cache key.
        command.env_remove("NVCC_PREPEND_FLAGS").env_remove("NVCC_APPEND_FLAGS");
        #[cfg(unix)]
        end_after(&mut command, super::environment::compile_timeout().map_err(io::Error::other)?);
        let output =
            command.current_dir(folder).env("TMPDIR", ".").stdin(Stdio::null()).output()?;
        Ok(Artifact {
            name: request.name.clone(),
            cubin: if output.status.success() {
                fs::read(folder.join(CUBIN_FILE))?
            } else {
                vec![]
            },
            log: String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
            ptx: String::new(),
        })
    }
}

/// Has the system end each of nvcc's programs that computes for longer, even once this one is gone.
#[cfg(unix)]
fn end_after(command: &mut Command, timeout: std::time::Duration) {
    use std::os::unix::process::CommandExt;

    let seconds = timeout.as_secs().min(u32::MAX.into()) + 1;
    let limit = libc::rlimit { rlim_cur: seconds, rlim_max: seconds };
    // SAFETY: one system call is safe between fork and exec. It fails only under a lower limit.
    unsafe {
        command.pre_exec(move || {
            libc::setrlimit(libc::RLIMIT_CPU, &limit);
            Ok(())
        })
    };
}

/// Reads "Cuda compilation tools, release 13.0, V13.0.88".
fn read_release(banner: &str) -> Option<((u32, u32), &str)> {
    let release = banner.split_once(", release ")?.1.lines().next()?;
    let (major, minor) = release.split(',').next()?.split_once('.')?;
    Some(((major.parse().ok()?, minor.parse().ok()?), release))
}
