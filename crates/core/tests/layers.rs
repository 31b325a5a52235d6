//! Imports go one way in every crate of the workspace: no circle between files, and no import
//! against a crate's layers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A folder may use only those on its left. Folders that share a place may not use each other.
const LAYERS: [(&str, &[&[&str]]); 2] = [
    ("core", &[&["types"], &["protocol"], &["detect", "recovery"], &["node"]]),
    ("worker", &[&["sys"], &["state"], &["hooks"], &["runtime"]]),
];

type ModulePath = Vec<String>;
type Imports = BTreeMap<ModulePath, BTreeSet<ModulePath>>;

/// The length of the comment or literal at the start of `code`, if there is one.
fn ignored_length(code: &str) -> Option<usize> {
    let through = |from: usize, end: &str| Some(from + code[from..].find(end)? + end.len());
    let after_hashes = code.strip_prefix('r').map(|rest| rest.trim_start_matches('#'));
    if code.starts_with("//") {
        through(0, "\n").or(Some(code.len()))
    } else if code.starts_with("/*") {
        through(2, "*/")
    } else if let Some(rest) = after_hashes.filter(|rest| rest.starts_with('"')) {
        let quote = code.len() - rest.len();
        through(quote + 1, &format!("\"{}", &code[1..quote]))
    } else if code.starts_with('"') {
        let mut escaped = false;
        let end = code.bytes().skip(1).position(|byte| {
            let ends = byte == b'"' && !escaped;
            escaped = byte == b'\\' && !escaped;
            ends
        });
        Some(end? + 2)
    } else if code.starts_with("'\\") {
        through(3, "'")
    } else if code.starts_with('\'') && code.chars().nth(2) == Some('\'') {
        through(1 + code[1..].chars().next()?.len_utf8(), "'")
    } else {
        None
    }
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn tokens(mut code: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = code.chars().next() {
        // The `b` or `c` before a raw string is no part of a word.
        let prefix =
            usize::from(["br#", "br\"", "cr#", "cr\""].iter().any(|raw| code.starts_with(raw)));
        if let Some(length) = ignored_length(&code[prefix..]) {
            code = &code[prefix + length..];
            continue;
        }
        let length = match code.find(|character| !is_in_word(character)).unwrap_or(code.len()) {
            0 if code.starts_with("::") => 2,
            0 => first.len_utf8(),
            word => word,
        };
        tokens.extend((!first.is_whitespace()).then_some(&code[..length]));
        code = &code[length..];
    }
    tokens
}

/// Reads a path, or a tree such as `a::{b, c as d}`. Each leaf comes with the name that it binds.
fn read_tree(rest: &mut &[&str], mut path: ModulePath, leaves: &mut Vec<(String, ModulePath)>) {
    while let Some((&token, after)) = rest.split_first() {
        *rest = after;
        if token == "{" {
            while rest.first().is_some_and(|next| *next != "}") {
                read_tree(rest, path.clone(), leaves);
                *rest = rest.strip_prefix(&[","]).unwrap_or(rest);
            }
            *rest = rest.get(1..).unwrap_or_default();
            return;
        }
        if token != "self" || path.is_empty() {
            path.push(token.to_owned());
        }
        let Some(after) = rest.strip_prefix(&["::"]) else { break };
        *rest = after;
    }
    let name = if let ["as", name, ..] = rest { Some(name.to_string()) } else { None };
    *rest = &rest[if name.is_some() { 2 } else { 0 }..];
    leaves.extend(name.or(path.last().cloned()).map(|name| (name, path)));
}

#[derive(Default)]
struct File {
    /// Every path that it names, as seen from its top level.
    paths: Vec<ModulePath>,
    /// What the `use` lines of its top level bind.
    bound: BTreeMap<String, ModulePath>,
}

fn parse(code: &str) -> File {
    let (tokens, mut file) = (tokens(code), File::default());
    // For each open brace, whether it is that of an inline module.
    let (mut rest, mut braces) = (&tokens[..], Vec::new());
    while !rest.is_empty() {
        let is_use = rest[0] == "use";
        if is_use || (rest[0].starts_with(is_in_word) && rest.get(1) == Some(&"::")) {
            let mut leaves = Vec::new();
            rest = &rest[usize::from(is_use)..];
            read_tree(&mut rest, Vec::new(), &mut leaves);
            for (name, mut path) in leaves {
                let supers = path.iter().take_while(|part| *part == "super").count();
                path.drain(..supers.min(braces.iter().filter(|inline| **inline).count()));
                if is_use && braces.is_empty() {
                    file.bound.insert(name, path.clone());
                }
                file.paths.push(path);
            }
            continue;
        }
        let is_module = matches!(rest, ["mod", _, "{", ..]);
        if is_module || rest[0] == "{" {
            braces.push(is_module);
        } else if rest[0] == "}" {
            braces.pop();
        }
        rest = &rest[if is_module { 3 } else { 1 }..];
    }
    file
}

fn read_folder(folder: &Path, module: &[String], files: &mut BTreeMap<ModulePath, File>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let is_root = path.is_file() && ["lib", "main", "mod"].contains(&name);
        let own: Vec<_> = module.iter().cloned().chain((!is_root).then(|| name.into())).collect();
        if path.is_dir() {
            read_folder(&path, &own, files);
        } else if path.extension().is_some_and(|extension| extension == "rs") && name != "main" {
            files.insert(own, parse(&fs::read_to_string(&path).unwrap()));
        }
    }
}

/// The file that defines what `path` names in the file `from`. Re-exports are followed.
fn resolve(files: &BTreeMap<ModulePath, File>, from: &[String], path: &[String]) -> ModulePath {
    let mut module = from.to_vec();
    for part in path {
        let child = [&module[..], std::slice::from_ref(part)].concat();
        let bound = files.get(&module).and_then(|file| file.bound.get(part));
        match (part.as_str(), bound) {
            ("crate", _) => module.clear(),
            ("super", _) => drop(module.pop()),
            ("self", _) => {}
            _ if files.contains_key(&child) => module = child,
            (_, Some(target)) if target.first() != Some(part) => {
                module = resolve(files, &module, target);
                if module.last() != target.last() {
                    break;
                }
            }
            _ => break,
        }
    }
    module
}

fn imports(files: &BTreeMap<ModulePath, File>) -> Imports {
    let of_file = |(module, file): (&ModulePath, &File)| {
        let used = file.paths.iter().map(|path| resolve(files, module, path));
        (module.clone(), used.filter(|other| other != module).collect())
    };
    files.iter().map(of_file).collect()
}

/// The shortest circle through each file that is in one. A parent and its own children may use
/// each other, so a circle may go from parents to children or the other way, but not both.
fn circles(imports: &Imports) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for (start, upward) in imports.keys().flat_map(|start| [(start, true), (start, false)]) {
        let (mut trails, mut seen) =
            (std::collections::VecDeque::from([vec![start]]), BTreeSet::new());
        while let Some(mut trail) = trails.pop_front() {
            let last = trail[trail.len() - 1];
            let counts = |next: &&ModulePath| {
                if upward { !next.starts_with(last) } else { !last.starts_with(next) }
            };
            let onward: Vec<_> = imports.get(last).into_iter().flatten().filter(counts).collect();
            if onward.contains(&start) {
                let lowest = (0..trail.len()).min_by_key(|index| trail[*index]).unwrap();
                trail.rotate_left(lowest);
                let names: Vec<_> = trail.iter().map(|module| module.join("::")).collect();
                found.insert(format!("circle: {} -> {}", names.join(" -> "), names[0]));
                break;
            }
            let unseen = onward.into_iter().filter(|next| seen.insert(*next));
            trails.extend(unseen.map(|next| [&trail[..], &[next]].concat()));
        }
    }
    found
}

fn against_layers(imports: &Imports, layers: &[&[&str]]) -> BTreeSet<String> {
    let place = |folder: &String| layers.iter().position(|layer| layer.contains(&folder.as_str()));
    let mut found = BTreeSet::new();
    for (module, used) in imports {
        let Some(folder) = module.first() else { continue };
        if place(folder).is_none() {
            found.insert(format!("{folder} is in no layer"));
        }
        for other in used {
            if other
                .first()
                .is_some_and(|theirs| theirs != folder && place(theirs) >= place(folder))
            {
                found.insert(format!("{} may not use {}", module.join("::"), other.join("::")));
            }
        }
    }
    found
}

#[test]
fn imports_go_one_way_in_every_crate() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut problems = Vec::new();
    assert!(LAYERS.iter().all(|(name, _)| crates.join(name).is_dir()));
    for entry in fs::read_dir(crates).unwrap() {
        let (entry, mut files) = (entry.unwrap(), BTreeMap::new());
        let name = entry.file_name().into_string().unwrap();
        read_folder(&entry.path().join("src"), &[], &mut files);
        let imports = imports(&files);
        let mut found = circles(&imports);
        if let Some((_, layers)) = LAYERS.iter().find(|(layered, _)| *layered == name) {
            found.extend(against_layers(&imports, layers));
        }
        problems.extend(found.into_iter().map(|problem| format!("crates/{name}: {problem}")));
    }
    assert!(problems.is_empty(), "\n{}", problems.join("\n"));
}

#[test]
fn the_check_sees_through_trees_and_re_exports_and_skips_text() {
    let sources = [
        ("low", "mod a; mod b; pub use b::B;"),
        ("low::a", "use super::{self as up, B}; fn f() { crate::high::g('\"') }"),
        ("low::b", "use crate::{low::{a::f}}; // crate::high\nconst T: &str = \"crate::high::g\";"),
        ("high", "mod tests { use super::*; }"),
    ];
    let files =
        sources.map(|(name, code)| (name.split("::").map(String::from).collect(), parse(code)));
    let imports = imports(&files.into());
    assert_eq!(Vec::from_iter(circles(&imports)), ["circle: low::a -> low::b -> low::a"]);
    let against = against_layers(&imports, &[&["low"], &["high"]]);
    assert_eq!(Vec::from_iter(against), ["low::a may not use high"]);
}
