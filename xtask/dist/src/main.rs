//! Packages the libraries, and tries them as a new user would. Run it with `cargo xtask dist`.
//!
//! The first check that fails ends the program, with the output of the command at fault.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use millpond_testkit::{Kind, Server};
use tempfile::TempDir;
use toml::Table;

const VERSION: &str = env!("CARGO_PKG_VERSION");

struct Library {
    name: &'static str,
    driver: Option<&'static str>,
    server: Option<Kind>,
}

const LIBRARIES: [Library; 4] = [
    Library {
        name: "millpond-core",
        driver: None,
        server: None,
    },
    Library {
        name: "millpond-sqlite",
        driver: Some("rusqlite"),
        server: None,
    },
    Library {
        name: "millpond-postgres",
        driver: Some("tokio-postgres"),
        server: Some(Kind::Postgres),
    },
    Library {
        name: "millpond-mysql",
        driver: Some("mysql_async"),
        server: Some(Kind::Mysql),
    },
];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let outside = TempDir::new().expect("create a temporary folder");
    let outside = outside.path();
    package(outside);
    let repository = format!("file://{}", commit_checkout().display());

    for library in &LIBRARIES {
        let package = Package::unpacked(library.name, outside);
        package.has_its_licences();
        package.has_the_pages_that_it_names();
        library.pulls_in_only_its_own_driver();

        let server = match library.server {
            Some(kind) => Some(Server::start(kind).await),
            None => None,
        };
        let url = server.as_ref().map(Server::url).unwrap_or_default();
        let from_package = |name| format!("path = {:?}", Package::unpacked(name, outside).folder);
        package.example_runs("the packages", from_package, &url);
        package.example_runs("git", |_| format!("git = {repository:?}"), &url);
        package.each_feature_is_documented_and_builds_alone();
    }
    println!("The packages are in {}", target().join("package").display());
}

fn package(outside: &Path) {
    let mut command = cargo(project(), "package");
    // Building the examples verifies them.
    command.args(["--allow-dirty", "--no-verify"]);
    run(command.args(LIBRARIES.map(|library| format!("--package={}", library.name))));
    for Library { name, .. } in LIBRARIES {
        let archive = target().join(format!("package/{name}-{VERSION}.crate"));
        run(Command::new("tar")
            .current_dir(outside)
            .arg("-xzf")
            .arg(archive));
    }
}

/// Commits the checkout as it stands, changes included, to a repository of its own.
fn commit_checkout() -> PathBuf {
    let repository = target().join("repository.git");
    let git = |arguments: &[&str]| {
        run(Command::new("git")
            .current_dir(project())
            .env("GIT_DIR", &repository)
            .env("GIT_WORK_TREE", project())
            // The user's own hooks and signing key have no part in this.
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .args(["-c", "user.name=dist", "-c", "user.email="])
            .args(arguments));
    };
    git(&["init"]);
    git(&["add", "--all"]);
    git(&["commit", "--allow-empty", "--message=Snapshot"]);
    repository
}

impl Library {
    fn pulls_in_only_its_own_driver(&self) {
        let tree = run(cargo(project(), "tree")
            .args(["--package", self.name, "--all-features", "--edges=no-dev"])
            .args(["--prefix=none", "--format={p} {f}"]));
        let uses = |word| tree.split([' ', ',', '\n']).any(|used| used == word);
        let drivers = LIBRARIES.iter().filter_map(|library| library.driver);
        let found: Vec<_> = drivers
            .chain(["turmoil", "test-util"])
            .filter(|&word| uses(word))
            .collect();
        assert_eq!(found, self.driver.as_slice(), "what {} uses", self.name);
        println!("{}: no other driver, turmoil or test-util", self.name);
    }
}

/// A library as the registry would serve it.
struct Package {
    name: &'static str,
    folder: PathBuf,
}

impl Package {
    fn unpacked(name: &'static str, outside: &Path) -> Self {
        let folder = outside.join(format!("{name}-{VERSION}"));
        Self { name, folder }
    }

    fn read(&self, file: &str) -> String {
        let text = fs::read_to_string(self.folder.join(file));
        text.unwrap_or_else(|error| panic!("{} lacks {file}: {error}", self.name))
    }

    /// Where git makes no links, the files would hold only a path.
    fn has_its_licences(&self) {
        assert!(self.read("LICENSE-MIT").contains("The Millpond authors"));
        assert!(self.read("LICENSE-APACHE").contains("Apache License"));
    }

    fn has_the_pages_that_it_names(&self) {
        let text = self.read("README.md") + &self.read("src/lib.rs");
        let words = text.split(['`', '"']);
        for page in words.filter(|word| word.contains("docs/") && word.ends_with(".md")) {
            let page = page.strip_prefix("../").unwrap_or(page);
            assert!(self.read(page).starts_with("# "), "{page} is not a page");
        }
    }

    /// The README's first code block in `language`.
    fn code(&self, language: &str) -> String {
        let readme = self.read("README.md");
        let mut blocks = readme.split("```").skip(1).step_by(2);
        let code = blocks.find_map(|block| block.strip_prefix(language)?.split_once('\n'));
        let (_, code) = code.unwrap_or_else(|| panic!("{}'s README has no {language}", self.name));
        code.to_owned()
    }

    /// Makes a new project of the README's code, with `source` in place of the registry.
    fn example_runs(&self, origin: &str, source: impl Fn(&'static str) -> String, url: &str) {
        let patches =
            LIBRARIES.map(|Library { name, .. }| format!("{name} = {{ {} }}", source(name)));
        let manifest = format!(
            "[package]\nname = 'example'\nedition = '2024'\n{}[patch.crates-io]\n{}\n",
            self.code("toml"),
            patches.join("\n")
        );
        let project = TempDir::new().expect("create a temporary folder");
        let project = project.path();
        fs::create_dir(project.join("src")).expect("create a folder");
        fs::write(project.join("Cargo.toml"), manifest).expect("write a file");
        fs::write(project.join("src/main.rs"), self.code("rust")).expect("write a file");
        let printed = run(cargo(project, "run").env("DATABASE_URL", url));
        assert_eq!(printed, "The answer is 42\n", "{}'s example", self.name);
        println!("{}: the README's example runs from {origin}", self.name);
    }

    fn each_feature_is_documented_and_builds_alone(&self) {
        let manifest: Table = self.read("Cargo.toml").parse().expect("a manifest");
        let features = manifest["features"].as_table().expect("a table").keys();
        let features: Vec<_> = features.filter(|&name| name != "default").collect();
        let check = |features: &str| {
            run(cargo(project(), "check")
                .args(["--package", self.name, "--no-default-features"])
                .args(["--features", features]));
        };
        check("");
        for feature in &features {
            let is_documented = self.read("README.md").contains(&format!("`{feature}`"));
            assert!(is_documented, "{}'s README omits `{feature}`", self.name);
            check(feature);
        }
        println!("{}: each of {features:?} builds alone", self.name);
    }
}

fn project() -> &'static Path {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    folders.nth(2).expect("this crate lies in the project")
}

/// Shared by every build, so that each dependency is compiled once.
fn target() -> PathBuf {
    project().join("target/dist")
}

fn cargo(folder: &Path, subcommand: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command
        .current_dir(folder)
        .arg(subcommand)
        .env("CARGO_TARGET_DIR", target())
        .env("CARGO_INCREMENTAL", "0")
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        // Overrides every other source of compiler flags.
        .env("CARGO_ENCODED_RUSTFLAGS", "");
    command
}

/// Returns what the command printed.
fn run(command: &mut Command) -> String {
    let output = command.output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed:\n{errors}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}
