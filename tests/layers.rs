//! The source's shape: a module uses only those before it, and no folder's files form a circle.
//!
//! It reads the paths that start with `crate`, `super`, `self` or a child module. Comments and test
//! modules do not count, and a re-exported item counts for the file that defines it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;

const LAYERS: &str = "vmpool_lock bytes tuning span error fork exit driver placement small stream \
                      heap observe ipc overflow relocate alloc pool buffer vec arena plan report neighbours \
                      cudarc testing internal";

/// The names from the crate's root down to a module or an item.
type Path = Vec<String>;

#[derive(Default)]
struct Module {
    /// What its code refers to. Only passing on a child's item is not a use of it.
    uses: Vec<Path>,
    /// The names that its `use` lines bring in, which other modules may import from it.
    imports: BTreeMap<String, Path>,
}

/// Words, `::` and single marks, without comments and test modules.
fn tokens(source: &str) -> Vec<String> {
    let (mut lines, mut tokens) = (source.lines().peekable(), Vec::new());
    while let Some(line) = lines.next() {
        if line == "#[cfg(test)]"
            && let Some(header) = lines.next_if(|next| next.contains("mod "))
        {
            if header.ends_with('{') {
                lines.find(|&line| line == "}");
            }
            continue;
        }
        let code = line.split("//").next().unwrap().replace("::", " :: ");
        let is_word = |c: char| c.is_alphanumeric() || "_:".contains(c);
        let space_out = |c| if is_word(c) { String::from(c) } else { format!(" {c} ") };
        let spaced: String = code.chars().map(space_out).collect();
        tokens.extend(spaced.split_whitespace().map(String::from));
    }
    tokens
}

/// Reads `a::{b, c::d as e}` off the front of `rest`, as each path with the name that it gets.
fn read_tree(rest: &mut &[String], mut path: Path) -> Vec<(String, Path)> {
    while let Some(token) = rest.split_off_first() {
        match token.as_str() {
            "{" => {
                let mut found = Vec::new();
                while rest[0] != "}" {
                    found.extend(read_tree(rest, path.clone()));
                    *rest = &rest[usize::from(rest[0] == ",")..];
                }
                *rest = &rest[1..];
                return found;
            }
            "crate" => path.clear(),
            "super" => _ = path.pop(),
            "self" => {}
            name => path.push(name.into()),
        }
        match *rest {
            [next, after @ ..] if next == "::" => *rest = after,
            [next, name, after @ ..] if next == "as" => {
                *rest = after;
                return vec![(name.clone(), path)];
            }
            _ => break,
        }
    }
    vec![(path.last().cloned().unwrap_or_default(), path)]
}

/// Reads the module `at` of the crate in `root`, and all that it declares.
fn read_module(root: &str, at: Path, modules: &mut BTreeMap<Path, Module>) {
    let stem = format!("{}/{root}/{}", env!("CARGO_MANIFEST_DIR"), at.join("/"));
    let read = |end| fs::read_to_string(format!("{stem}{end}")).ok();
    let tokens = tokens(&[".rs", "/mod.rs", "lib.rs"].into_iter().find_map(read).expect(&stem));
    let declarations = tokens.windows(3).filter(|it| it[0] == "mod" && it[2] == ";");
    let children: Vec<&str> = declarations.map(|it| it[1].as_str()).collect();

    let (mut module, mut rest) = (Module::default(), &tokens[..]);
    while let [first, second, ..] = rest {
        let before = &tokens[..tokens.len() - rest.len()];
        let follows = |word: &str| before.last().is_some_and(|last| last == word);
        let is_local = ["crate", "super", "self"].iter().chain(&children).any(|it| it == first);
        if !is_local || second != "::" || follows("::") || follows("in") {
            rest = &rest[1..];
            continue;
        }
        for (name, path) in read_tree(&mut rest, at.clone()) {
            let mentions = tokens.iter().filter(|&token| *token == name).count();
            if !(follows("use") && path.starts_with(&at) && mentions == 1) {
                module.uses.push(path.clone());
            }
            if follows("use") {
                module.imports.insert(name, path);
            }
        }
    }
    for child in children {
        read_module(root, [&at[..], &[child.into()]].concat(), modules);
    }
    modules.insert(at, module);
}

/// The module that defines what `path` names.
fn definer(path: &[String], modules: &BTreeMap<Path, Module>) -> Path {
    let depth = (0..=path.len()).rfind(|&depth| modules.contains_key(&path[..depth])).unwrap();
    match path.get(depth).and_then(|name| modules[&path[..depth]].imports.get(name)) {
        Some(source) if source != path => definer(source, modules),
        _ => path[..depth].to_vec(),
    }
}

/// Each module of the crate in `root`, paired with each other module that it uses.
fn uses(root: &str) -> BTreeSet<(Path, Path)> {
    let mut modules = BTreeMap::new();
    read_module(root, Path::new(), &mut modules);
    let paths = modules.iter().flat_map(|(at, it)| it.uses.iter().map(move |path| (at, path)));
    let pairs = paths.map(|(at, path)| (at.clone(), definer(path, &modules)));
    pairs.filter(|(user, used)| user != used).collect()
}

/// The shortest way from any node back to itself.
fn shortest_circle<'a>(edges: &BTreeSet<(&'a str, &'a str)>) -> Option<Vec<&'a str>> {
    let mut walks: VecDeque<_> = edges.iter().map(|&(from, to)| vec![from, to]).collect();
    let mut reached = edges.clone();
    while let Some(walk) = walks.pop_front() {
        let (start, end) = (walk[0], walk[walk.len() - 1]);
        if start == end {
            return Some(walk);
        }
        for &(_, next) in edges.iter().filter(|edge| edge.0 == end) {
            if reached.insert((start, next)) {
                walks.push_back([&walk[..], &[next]].concat());
            }
        }
    }
    None
}

#[test]
fn a_module_uses_only_those_before_it() {
    let rank = |name: &String| {
        let rank = LAYERS.split(' ').position(|layer| layer == name);
        rank.unwrap_or_else(|| panic!("`{name}` is missing from LAYERS"))
    };
    let upward: Vec<_> = (uses("src").iter())
        .filter(|(user, used)| !user.is_empty() && user.first().map(rank) < used.first().map(rank))
        .map(|(user, used)| format!("{} uses {}", user.join("::"), used.join("::")))
        .collect();
    assert!(upward.is_empty(), "{upward:#?}");
}

#[test]
fn the_files_of_a_folder_form_no_circle() {
    let mut circles = Vec::new();
    for root in ["src", "crates/lock/src", "crates/plan/src"] {
        let (uses, mut folders) = (uses(root), BTreeMap::<_, BTreeSet<_>>::new());
        for (user, used) in &uses {
            // In the folder that holds both, a subfolder counts as one file.
            let depth = user.iter().zip(used).take_while(|(a, b)| a == b).count();
            let [from, to] = [user, used].map(|path| path.get(depth).map_or("mod", String::as_str));
            folders.entry(user[..depth].join("/")).or_default().insert((from, to));
        }
        circles.extend(folders.iter().filter_map(|(folder, edges)| {
            Some(format!("{root}/{folder}: {}", shortest_circle(edges)?.join(" -> ")))
        }));
    }
    assert!(circles.is_empty(), "{circles:#?}");
}
