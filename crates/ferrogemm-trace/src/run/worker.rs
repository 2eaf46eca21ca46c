//! A Python process that executes one reference and one solution, a request at a time.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

const PROGRAM: [(&str, &str); 3] = [
    ("trace_worker.py", include_str!("../../python/trace_worker.py")),
    ("trace_inputs.py", include_str!("../../python/trace_inputs.py")),
    ("trace_measures.py", include_str!("../../python/trace_measures.py")),
];
const KEPT_LOG_BYTES: u64 = 64 << 10;
/// How often to see whether the worker lives, since its children may keep the socket open.
const POLL: Duration = Duration::from_millis(100);

/// Why a request has no answer.
pub enum Stop {
    Failed(String),
    TimedOut,
}

pub struct Worker {
    process: Child,
    socket: BufReader<UnixStream>,
    log: File,
    scratch: TempDir,
}

impl Worker {
    pub fn start(python: &Path) -> io::Result<Self> {
        let scratch = TempDir::with_prefix("ferrogemm-trace-")?;
        for (name, text) in PROGRAM {
            fs::write(scratch.path().join(name), text)?;
        }
        let log_path = scratch.path().join("log");
        let log = File::options().create(true).read(true).append(true).open(log_path)?;
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(POLL))?;
        let mut command = Command::new(python);
        command.arg("-u").arg(scratch.path().join(PROGRAM[0].0)).process_group(0);
        command.stdin(OwnedFd::from(theirs)).stdout(log.try_clone()?).stderr(log.try_clone()?);
        end_with_this_process(&mut command);
        Ok(Self { process: command.spawn()?, socket: BufReader::new(ours), log, scratch })
    }

    /// A folder for sources, which is on the worker's module path.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Calls a method of the Python class `Worker`.
    pub fn call(&mut self, method: &str, arguments: Value, limit: Duration) -> Result<Value, Stop> {
        let start = Instant::now();
        let request = format!("{}\n", json!([method, arguments]));
        // If this fails the worker has ended, and the loop below says how.
        let _ = self.socket.get_mut().write_all(request.as_bytes());
        let mut line = Vec::new();
        loop {
            let read = self.socket.read_until(b'\n', &mut line);
            if line.ends_with(b"\n") {
                break;
            } else if let Ok(Some(status)) = self.process.try_wait() {
                return Err(Stop::Failed(format!("the process ended with {status}")));
            } else if start.elapsed() > limit {
                return Err(Stop::TimedOut);
            } else if !read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                std::thread::sleep(POLL / 10);
            }
        }
        let mut reply: Value = serde_json::from_slice(&line).unwrap_or_default();
        match reply.get_mut("result") {
            Some(result) => Ok(result.take()),
            None => Err(Stop::Failed(reply["error"].as_str().unwrap_or("a garbled reply").into())),
        }
    }

    /// The end of what the worker has printed since the last call.
    pub fn take_log(&mut self) -> String {
        let mut bytes = Vec::new();
        let mut read = || {
            let skipped = self.log.metadata()?.len().saturating_sub(KEPT_LOG_BYTES);
            if skipped > 0 {
                writeln!(bytes, "[{skipped} bytes left out]")?;
            }
            self.log.seek(SeekFrom::Start(skipped))?;
            (&self.log).take(KEPT_LOG_BYTES).read_to_end(&mut bytes)?;
            self.log.set_len(0)
        };
        match read() {
            Ok(()) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) => format!("[the log cannot be read: {error}]\n"),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointers. The group is the worker's own, with its children.
        unsafe { libc::killpg(self.process.id() as libc::pid_t, libc::SIGKILL) };
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Ctrl-C does not reach the worker's group, and a stuck solution would hold the GPU for ever.
fn end_with_this_process(command: &mut Command) {
    #[cfg(target_os = "linux")]
    // SAFETY: prctl is one system call, so it may run between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            Ok(())
        });
    }
}
