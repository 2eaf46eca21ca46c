use std::os::unix::fs::symlink;

use serde_json::json;

use super::*;

const VARIANTS: &str = r#"[common]
definition = "small"
author = "me"
language = "python"
entry_point = "main.py::run"

[variants.first]
source_dir = "one"

[variants.second]
name = "renamed"
description = "Returns its result"
source_dir = "two"
language = "triton"
dependencies = ["triton"]
destination_passing_style = false
"#;

fn with_sources() -> Sample {
    let sample = Sample::new();
    sample.write("kit/config.toml", format!("\u{feff}{}", VARIANTS.replace('\n', "\r\n")));
    sample.write("kit/one/main.py", "\u{feff}from .parts import a\r\n");
    sample.write("kit/one/parts/__init__.py", "");
    sample.write("kit/one/notes.txt", "not a source");
    sample.write("kit/one/.venv/site.py", "hidden");
    sample.write("kit/two/main.py", "two");
    sample
}

#[test]
fn variants_inherit_what_is_common() {
    let sample = with_sources();
    sample.run("pack kit --into .", 0);
    let first = sample.json("solutions/me/gemm/small/first.json");
    let sources = json!([
        {"path": "main.py", "content": "from .parts import a\n"},
        {"path": "parts/__init__.py", "content": "\n"},
    ]);
    assert_eq!(first["sources"], sources);
    assert_eq!(first["spec"]["destination_passing_style"], true);
    let second = sample.json("solutions/me/gemm/small/renamed.json");
    assert_eq!(second["description"], "Returns its result");
    let spec = json!({
        "language": "triton",
        "target_hardware": ["cuda"],
        "entry_point": "main.py::run",
        "dependencies": ["triton"],
        "destination_passing_style": false,
        "binding": null,
    });
    assert_eq!(second["spec"], spec);

    sample.write("kit/two/main.py", "newer");
    assert_eq!(sample.run("pack kit --into . --variants second", 0).lines().count(), 1);
    assert!(sample.read("solutions/me/gemm/small/renamed.json").contains("newer"));
    sample.expect("validate .", 0, "3 solutions");
}

#[test]
fn the_starter_kits_dialect_finds_its_sources_by_language() {
    let sample = Sample::new();
    let config = "[solution]\nname = 'kernel'\ndefinition = 'any'\nauthor = 'A Team'\n\n\
        [build]\nlanguage = 'cuda'\nentry_point = 'kernel.cu::run'\nbinding = 'torch'\nflags = 1\n";
    sample.write("config.toml", config);
    sample.write("solution/cuda/kernel.cu", "kernel");
    sample.write("solution/triton/kernel.py", "other");
    sample.write("kernel.json", "{\"precious\": true}");
    sample.expect("pack config.toml", 1, "holds something other than the solution `kernel`");
    assert!(sample.read("kernel.json").contains("precious"));
    sample.expect("pack . --into .", 1, "has no sound definition `any`");
    sample.expect("pack . --output new", 0, "config.toml:10: warning: build.flags: is not a known");
    let packed = sample.json("new/kernel.json");
    assert_eq!(packed["sources"], json!([{"path": "kernel.cu", "content": "kernel"}]));
    assert_eq!(packed["spec"]["binding"], "torch");
}

#[test]
fn a_namesake_of_another_author_or_definition_is_kept() {
    let sample = with_sources();
    sample.run("pack kit --output new", 0);
    let first = sample.read("new/first.json");
    for old in ["\"me\"", "\"small\""] {
        sample.write("kit/config.toml", VARIANTS.replace(old, "\"other\""));
        sample.expect("pack kit --output new", 1, "holds something other than the solution");
        assert_eq!(sample.read("new/first.json"), first);
    }
}

#[test]
fn a_linked_folder_is_not_left_out_in_silence() {
    let sample = with_sources();
    symlink("../two", sample.path("kit/one/shared")).unwrap();
    sample.expect("pack kit --output new", 0, "kit/one/shared: warning: is a link to a folder");
}

#[test]
fn a_faulty_config_writes_nothing() {
    let sample = with_sources();
    sample.write("outside/main.py", "secret");
    sample.write("kit/linked/main.py", "x");
    symlink("../outside", sample.path("kit/door")).unwrap();
    symlink("../../outside/main.py", sample.path("kit/linked/leak.py")).unwrap();
    let absolute = format!("{:?}", sample.path("outside"));
    for (old, new, message) in [
        ("\"two\"", "\"../outside\"", ":13: fault: source_dir: expected a path inside"),
        ("\"two\"", &absolute, ":13: fault: source_dir: expected a path inside"),
        ("\"two\"", "\"door\"", "kit/door is a link that leaves"),
        ("\"two\"", "\"linked\"", "leak.py: fault: is a link that leaves"),
        ("\"two\"", "\"three\"", "there is no folder kit/three"),
        ("main.py::", "../main.py::", ":5: fault: entry_point: ../main.py is not among"),
        ("\"renamed\"", "\"first\"", ":11: fault: name: another variant has it"),
        ("false", "\"no\"", ":16: fault: destination_passing_style: expected true or false"),
        ("false", "no", ":16: fault: not valid TOML"),
        ("author", "writer", ":7: fault: author: is missing"),
        ("variants.", "kinds.", "expected [solution] with [build], or else"),
    ] {
        sample.write("kit/config.toml", VARIANTS.replace(old, new));
        sample.expect("pack kit --output new", 1, message);
        assert!(!sample.path("new").exists());
    }
}
