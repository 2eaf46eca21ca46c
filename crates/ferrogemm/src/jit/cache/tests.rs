use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use super::*;
use crate::jit::compile::{included_headers, request};
use crate::jit::nvrtc::Request;
use crate::jit::tests::Probe;
use crate::jit::{BuildOptions, KernelSpec, compile, nvrtc};

fn probe_request() -> Request {
    let kernel = Probe::storing(7);
    request(kernel.name(), kernel.source(), (9, 0), BuildOptions::default())
}

fn empty_cache() -> (TempDir, DiskCache) {
    let folder = TempDir::new().unwrap();
    let cache = DiskCache { folder: folder.path().into(), limit_bytes: FOLDER_BYTES };
    (folder, cache)
}

fn sample(number: u8) -> (Key, Artifact) {
    let (name, ptx, log) = ("name".into(), "ptx".into(), "log".into());
    (Key(blake3::hash(&[number])), Artifact { name, cubin: vec![number; 100], ptx, log })
}

/// The tests below also run this one in processes of their own, each with a troubled cache.
#[test]
fn gives_what_the_compiler_gives() {
    let expected = nvrtc(None).unwrap().compile(&probe_request()).unwrap().cubin;
    for _ in 0..2 {
        let artifact = compile(&Probe::storing(7), (9, 0), BuildOptions::default()).unwrap();
        assert!(artifact.cubin == expected && artifact.report().is_some());
    }
}

/// A process that compiles through the cache in `folder`, after the shell commands `limits`.
fn compiler_process(folder: &Path, limits: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{limits}\nexec \"$@\""), "sh"]);
    command.arg(std::env::current_exe().unwrap());
    command.args(["--exact", "jit::cache::tests::gives_what_the_compiler_gives"]);
    command.env("FERROGEMM_CACHE_DIR", folder).env("FERROGEMM_NVRTC", &nvrtc(None).unwrap().path);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn assert_right(process: io::Result<std::process::Child>) {
    let output = process.unwrap().wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{output:?}");
}

#[test]
fn sixteen_processes_share_an_empty_cache_after_one_dies_writing() {
    let (folder, cache) = empty_cache();
    // Passing the file size limit kills a process in the middle of its write.
    let victim = compiler_process(folder.path(), "ulimit -c 0; ulimit -f 1").output().unwrap();
    assert!(victim.status.signal().is_some(), "{victim:?}");
    let [leftover] = &cache.entries().unwrap()[..] else { panic!("expected one partial file") };
    assert!(leftover.bytes > 0 && leftover.read().is_none());

    let processes: Vec<_> = (0..16).map(|_| compiler_process(folder.path(), "").spawn()).collect();
    processes.into_iter().for_each(assert_right);
    let entries = cache.entries().unwrap();
    assert_eq!((entries.len(), entries.iter().filter_map(CachedKernel::read).count()), (2, 1));
}

#[test]
fn a_truncated_entry_is_replaced() {
    let (folder, cache) = empty_cache();
    assert_right(compiler_process(folder.path(), "").spawn());
    let entry = cache.entries().unwrap().remove(0);
    File::options().write(true).open(&entry.path).unwrap().set_len(entry.bytes / 2).unwrap();
    assert!(entry.read().is_none());
    assert_right(compiler_process(folder.path(), "").spawn());
    assert!(entry.read().is_some());
}

#[test]
fn a_hit_skips_the_compiler() {
    let (folder, cache) = empty_cache();
    let key = Key::new(&probe_request(), &nvrtc(None).unwrap().identity);
    let mut marked = nvrtc(None).unwrap().compile(&probe_request()).unwrap();
    marked.log += "a new compile would not say this";
    cache.store(&key, &marked).unwrap();
    assert_right(compiler_process(folder.path(), "").spawn());
    assert_eq!(cache.load(&key), Some(marked));
}

#[test]
fn a_full_read_only_or_impossible_folder_is_a_miss() {
    let (folder, cache) = empty_cache();
    assert_right(compiler_process(folder.path(), "trap '' XFSZ; ulimit -f 1").spawn());
    assert!(cache.entries().unwrap().is_empty());

    let (file, read_only) = (folder.path().join("file"), folder.path().join("read-only"));
    fs::write(&file, "").unwrap();
    assert_right(compiler_process(&file.join("cache"), "").spawn());
    assert!(DiskCache { folder: file, ..cache }.check_writable().is_err());
    fs::create_dir(&read_only).unwrap();
    fs::set_permissions(&read_only, fs::Permissions::from_mode(0o555)).unwrap();
    assert_right(compiler_process(&read_only, "").spawn());
}

#[test]
fn the_default_folder_is_under_xdg_or_home_or_nowhere() {
    for (variable, inside) in
        [("XDG_CACHE_HOME", "ferrogemm"), ("HOME", ".cache/ferrogemm"), ("NO_HOME", "")]
    {
        let (folder, cache) = empty_cache();
        let mut command = compiler_process(Path::new(""), "");
        command.env_remove("HOME").env_remove("XDG_CACHE_HOME").env(variable, folder.path());
        assert_right(command.current_dir(folder.path()).spawn());
        let cache = DiskCache { folder: folder.path().join(inside), ..cache };
        assert_eq!(cache.entries().unwrap().len(), usize::from(!inside.is_empty()));
    }
}

#[test]
fn any_damage_is_a_miss() {
    let (key, artifact) = sample(1);
    let bytes = entry::encode(&key, &artifact);
    assert_eq!(entry::decode(&key, &bytes), Some(artifact));
    assert_eq!(entry::decode(&sample(2).0, &bytes), None);
    for position in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[position] ^= 1;
        assert_eq!(entry::decode(&key, &flipped), None);
        assert_eq!(entry::decode(&key, &bytes[..position]), None);
    }
}

#[test]
fn the_key_covers_source_headers_options_and_compiler() {
    let key = Key::new(&probe_request(), "13.0");
    assert_eq!(key, Key::new(&probe_request(), "13.0"));
    assert_ne!(key, Key::new(&probe_request(), "13.1"));
    let changes: [fn(&mut Request); 3] = [
        |request| request.source.push(' '),
        |request| request.headers.last_mut().unwrap().1 = "",
        |request| request.options.push("-G".into()),
    ];
    for change in changes {
        let mut request = probe_request();
        change(&mut request);
        assert_ne!(key, Key::new(&request, "13.0"));
    }
    let all = [("a", "#include \"b\""), ("b", " # include <a> // a cycle"), ("unused", "")];
    assert_eq!(included_headers("#include \"a\"", &all), all[..2]);
}

#[test]
fn the_least_recently_used_entry_goes_first() {
    let (_folder, mut cache) = empty_cache();
    let samples = [0, 1, 2].map(sample);
    cache.limit_bytes = 2 * entry::encode(&samples[0].0, &samples[0].1).len() as u64;
    for (hour, (key, artifact)) in (0..).zip(&samples[..2]) {
        cache.store(key, artifact).unwrap();
        let written = SystemTime::UNIX_EPOCH + Duration::from_secs(3600 * hour);
        File::open(cache.path_of(key)).unwrap().set_modified(written).unwrap();
    }
    cache.load(&samples[0].0).unwrap();
    cache.store(&samples[2].0, &samples[2].1).unwrap();
    assert_eq!(samples.map(|(key, _)| cache.load(&key).is_some()), [true, false, true]);
}

#[test]
fn clearing_spares_other_files() {
    let (folder, cache) = empty_cache();
    let (key, artifact) = sample(0);
    cache.store(&key, &artifact).unwrap();
    cache.create_partial(&key).unwrap();
    for name in ["notes.txt", "mine.kernel", "a.b.partial", &key.0.to_string()] {
        fs::write(folder.path().join(name), "keep").unwrap();
    }
    fs::create_dir(cache.path_of(&sample(1).0)).unwrap();
    assert_eq!(cache.load(&sample(1).0), None);
    assert_eq!(cache.clear().unwrap(), 2);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 5);
}
