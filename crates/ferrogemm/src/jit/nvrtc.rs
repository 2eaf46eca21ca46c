//! NVRTC, loaded at run time.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::Once;

use libloading::Library;

use super::Artifact;
use super::environment::Topic;
use crate::dylib::{loader_message, symbol_table};
use crate::{Error, Result};

type RawProgram = *mut c_void;
type SizeOf = unsafe extern "C" fn(RawProgram, *mut usize) -> c_int;
type TextOf = unsafe extern "C" fn(RawProgram, *mut c_char) -> c_int;

symbol_table! {
    struct Functions {
        fn nvrtcVersion(major: *mut c_int, minor: *mut c_int);
        fn nvrtcGetNumSupportedArchs(count: *mut c_int);
        fn nvrtcGetSupportedArchs(architectures: *mut c_int);
        fn nvrtcCreateProgram(
            program: *mut RawProgram,
            source: *const c_char,
            name: *const c_char,
            header_count: c_int,
            headers: *const *const c_char,
            header_names: *const *const c_char,
        );
        fn nvrtcDestroyProgram(program: *mut RawProgram);
        fn nvrtcCompileProgram(program: RawProgram, count: c_int, options: *const *const c_char);
        fn nvrtcGetProgramLogSize(program: RawProgram, size: *mut usize);
        fn nvrtcGetProgramLog(program: RawProgram, log: *mut c_char);
        fn nvrtcGetPTXSize(program: RawProgram, size: *mut usize);
        fn nvrtcGetPTX(program: RawProgram, ptx: *mut c_char);
        fn nvrtcGetCUBINSize(program: RawProgram, size: *mut usize);
        fn nvrtcGetCUBIN(program: RawProgram, cubin: *mut c_char);
    }
}

/// All that a compiler's output depends on, apart from the compiler.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub name: String,
    pub source: String,
    pub headers: Vec<(&'static str, &'static str)>,
    pub options: Vec<String>,
    pub capability: (u32, u32),
    pub ptx_only: bool,
}

/// A loaded NVRTC library.
pub struct Nvrtc {
    /// The file, or its bare name if the system's loader found it.
    pub path: PathBuf,
    /// Major and minor version.
    pub version: (u32, u32),
    /// Tells releases apart in cache keys, wherever they are installed.
    pub(super) identity: String,
    /// The capabilities that it compiles for, as in 103 for 10.3.
    architectures: Vec<c_int>,
    functions: Functions,
    started: Once,
    _libraries: (Library, Option<Library>),
}

impl Nvrtc {
    /// Loads one file, or says what is wrong with it.
    pub(super) fn load(path: &Path) -> std::result::Result<Self, String> {
        // SAFETY: NVRTC's initialisers ask nothing of the caller.
        let library = unsafe { Library::new(path) }.map_err(|error| loader_message(&error))?;
        // SAFETY: the table follows nvrtc.h, and the result keeps the library loaded.
        let functions = unsafe { Functions::resolve(&library) }
            .map_err(|symbol| format!("it has no function {symbol}"))?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to live integers.
        if unsafe { (functions.nvrtcVersion)(&mut major, &mut minor) } != 0 {
            return Err("it does not give its version".into());
        }
        let mut count = 0;
        // SAFETY: the pointers are to a live integer, and to as many as that says.
        let architectures = unsafe {
            (functions.nvrtcGetNumSupportedArchs)(&mut count);
            let mut architectures = vec![0; count as usize];
            (functions.nvrtcGetSupportedArchs)(architectures.as_mut_ptr());
            architectures
        };
        // NVRTC opens this sibling by bare name, which finds it only once it is loaded.
        let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        // SAFETY: as above.
        let builtins = unsafe { Library::new(&builtins) }.ok();
        let version = (major as u32, minor as u32);
        // Patch releases report the same version, but differ in size.
        let identity = format!("{major}.{minor} {}", path.metadata().map_or(0, |file| file.len()));
        Ok(Self {
            path: path.into(),
            version,
            identity,
            architectures,
            functions,
            started: Once::new(),
            _libraries: (library, builtins),
        })
    }

    pub(super) fn knows(&self, (major, minor): (u32, u32)) -> bool {
        self.architectures.contains(&((10 * major + minor) as c_int))
    }

    /// Through its first compile, NVRTC has SIGINT and SIGTERM end the process, and afterwards it puts
    /// the handlers back without their flags. So that compile is of nothing, and we put them back.
    pub(super) fn start(&self, request: &Request) {
        self.started.call_once(|| {
            let nothing = Request { source: String::new(), headers: Vec::new(), ..request.clone() };
            keeping_signal_handlers(|| {
                let program = Program::new(&self.functions, &nothing);
                // Without this option, NVRTC's own cache could answer.
                let options = Strings::new(self.no_cache());
                program.and_then(|program| Ok(program.compile(&options?))).ok();
            });
        });
    }

    /// Hits in NVRTC's own cache come without the register report.
    fn no_cache(&self) -> Option<&str> {
        (self.version >= (12, 9)).then_some("--no-cache")
    }

    pub(super) fn compile(&self, request: &Request) -> Result<Artifact> {
        let failure = |log| Error::Compile { kernel: request.name.clone(), log };
        Topic::Commands.print(format_args!("{:?} {}", self.path, request.options.join(" ")));
        let program = Program::new(&self.functions, request).map_err(failure)?;
        let options = request.options.iter().map(String::as_str).chain(self.no_cache());
        let status = program.compile(&Strings::new(options).map_err(failure)?);

        let functions = &self.functions;
        let log = program.text(functions.nvrtcGetProgramLogSize, functions.nvrtcGetProgramLog);
        let mut artifact = Artifact { name: request.name.clone(), log, ..Artifact::default() };
        if request.ptx_only {
            artifact.ptx = program.text(functions.nvrtcGetPTXSize, functions.nvrtcGetPTX);
        } else {
            artifact.cubin = program.bytes(functions.nvrtcGetCUBINSize, functions.nvrtcGetCUBIN);
        }
        if status != 0 || (artifact.ptx.is_empty() && artifact.cubin.is_empty()) {
            let path = self.path.display();
            return Err(failure(format!("{}\n{path} returned status {status}", artifact.log)));
        }
        Ok(artifact)
    }
}

#[cfg(unix)]
fn keeping_signal_handlers(work: impl FnOnce()) {
    // SAFETY: each action is plain data, which the system fills in and then gets back.
    unsafe {
        let actions = [libc::SIGINT, libc::SIGTERM, libc::SIGXFSZ].map(|signal| {
            let mut action = std::mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            (signal, action)
        });
        work();
        for (signal, action) in actions {
            libc::sigaction(signal, &action, ptr::null_mut());
        }
    }
}

#[cfg(not(unix))]
fn keeping_signal_handlers(work: impl FnOnce()) {
    work();
}

/// An array of C strings.
struct Strings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl Strings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> std::result::Result<Self, String> {
        let owners: std::result::Result<Vec<_>, _> = texts.into_iter().map(CString::new).collect();
        let owners = owners.map_err(|error| error.to_string())?;
        Ok(Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners })
    }
}

struct Program<'a> {
    functions: &'a Functions,
    raw: RawProgram,
}

impl<'a> Program<'a> {
    fn new(functions: &'a Functions, request: &Request) -> std::result::Result<Self, String> {
        let main = Strings::new([&*request.source, &format!("{}.cu", request.name)])?;
        let names = Strings::new(request.headers.iter().map(|header| header.0))?;
        let texts = Strings::new(request.headers.iter().map(|header| header.1))?;
        let mut raw = ptr::null_mut();
        // SAFETY: the strings outlive the call, which copies them, and the arrays are equally long.
        let status = unsafe {
            (functions.nvrtcCreateProgram)(
                &mut raw,
                main.pointers[0],
                main.pointers[1],
                texts.pointers.len() as c_int,
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            )
        };
        match status {
            0 => Ok(Self { functions, raw }),
            _ => Err(format!("nvrtcCreateProgram returned status {status}")),
        }
    }

    fn compile(&self, options: &Strings) -> c_int {
        let count = options.pointers.len() as c_int;
        // SAFETY: the program is live and the array holds `count` strings.
        unsafe { (self.functions.nvrtcCompileProgram)(self.raw, count, options.pointers.as_ptr()) }
    }

    /// One of the outputs, which is empty if the compiler did not make it.
    fn bytes(&self, size_of: SizeOf, text_of: TextOf) -> Vec<u8> {
        let mut size = 0;
        // SAFETY: the program is live.
        if unsafe { size_of(self.raw, &mut size) } != 0 || size == 0 {
            return Vec::new();
        }
        let mut bytes = vec![0_u8; size];
        // SAFETY: the vector has the size that NVRTC asked for.
        if unsafe { text_of(self.raw, bytes.as_mut_ptr().cast()) } != 0 {
            bytes.clear();
        }
        bytes
    }

    fn text(&self, size_of: SizeOf, text_of: TextOf) -> String {
        let bytes = self.bytes(size_of, text_of);
        CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is live and is not used again.
        unsafe { (self.functions.nvrtcDestroyProgram)(&mut self.raw) };
    }
}
