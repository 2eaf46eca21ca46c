//! Embeds every file under `kernels/`, so that the library needs no include path at run time.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn collect(folder: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            collect(&path, files)?;
        } else if path.extension().is_some_and(|extension| extension == "cuh") {
            files.push(path);
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=kernels");
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("kernels");
    let mut files = Vec::new();
    collect(&root, &mut files)?;
    files.sort();

    let mut table = String::from("&[\n");
    for file in &files {
        let name = file.strip_prefix(&root)?.to_string_lossy().replace('\\', "/");
        // Checkouts that share a target folder share this table, so it must name none of them.
        let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", {name:?})"#);
        table += &format!("    ({name:?}, include_str!({path})),\n");
    }
    fs::write(Path::new(&env::var("OUT_DIR")?).join("headers.rs"), table + "]\n")?;
    Ok(())
}
