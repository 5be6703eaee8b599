#include "offsim/core/files.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "offsim/core/file_streams.hpp"
#include "offsim/core/json.hpp"
#include "support/catch.hpp"

using namespace offsim;
namespace fs = std::filesystem;

namespace {

struct Folder {
  fs::path path = fs::temp_directory_path() / ("offsim-files-" + std::to_string(getpid()));
  Folder() { fs::create_directories(path); }
  ~Folder() { fs::remove_all(path); }
};

}  // namespace

TEST_CASE("a name that ends in .gz is packed, and reads back whole") {
  const Folder folder;
  const std::string content(300'000, 'x');
  write_file(folder.path / "a.gz", content);
  CHECK(fs::file_size(folder.path / "a.gz") < 1000);
  CHECK(read_file(folder.path / "a.gz") == content);

  fs::resize_file(folder.path / "a.gz", 100);
  CHECK_THROWS_WITH(read_file(folder.path / "a.gz"), Says("a.gz: the gzip data is damaged or cut short"));
}

TEST_CASE("a failed write leaves nothing behind") {
  const Folder folder;
  fs::create_directory(folder.path / "taken");
  CHECK_THROWS_WITH(write_file(folder.path / "taken", "new"), Says("taken: cannot write"));
  CHECK(std::distance(fs::directory_iterator(folder.path), fs::directory_iterator()) == 1);
}

TEST_CASE("a process that is killed while it writes leaves the earlier file whole") {
  const Folder folder;
  write_file(folder.path / "a", "old");
  const pid_t writer = fork();
  if (writer == 0) {
    OutputStream output(folder.path / "a");
    output.write(std::string(300'000, 'x'));
    std::raise(SIGKILL);
  }
  int status = 0;
  REQUIRE(waitpid(writer, &status, 0) == writer);
  CHECK(WIFSIGNALED(status));
  CHECK(read_file(folder.path / "a") == "old");
}

TEST_CASE("a name with a null character does not stand for the file that it begins with") {
  const Folder folder;
  write_file(folder.path / "a", "old");
  const fs::path longer = folder.path / std::string("a\0b", 3);
  CHECK_THROWS_WITH(write_file(longer, "new"), Says("remove its null character"));
  CHECK_THROWS_WITH(read_file(longer), Says("remove its null character"));
  CHECK(read_file(folder.path / "a") == "old");
}

TEST_CASE("two writers of one file do not mix their text") {
  const Folder folder;
  OutputStream first(folder.path / "a");
  first.write("the first");
  write_file(folder.path / "a", "the longer second");
  first.commit();
  CHECK(read_file(folder.path / "a") == "the first");
}

TEST_CASE("writing through a link changes its target") {
  const Folder folder;
  write_file(folder.path / "target", "old");
  fs::create_symlink("target", folder.path / "link");
  write_file(folder.path / "link", "new");
  CHECK(read_file(folder.path / "target") == "new");
}

TEST_CASE("a JSON error names the file and the path to the value") {
  const JsonFile file(R"({"a": [{"b": 1}, {"b": -2}]})", "f.json");
  const auto items = file.root()["a"].items();
  CHECK(items[0]["b"].integer() == 1);
  CHECK_THROWS_WITH(items[1]["b"].integer(), Says("f.json: a[1].b is -2; expected a whole number"));
  CHECK_THROWS_WITH(items[1]["c"], Says("f.json: a[1] lacks \"c\""));
  CHECK_THROWS_WITH(JsonFile("{\n\"a\": }", "f.json"), Says("f.json: not valid JSON") && Says("line 2"));
}

TEST_CASE("JSON may nest 200 deep and no deeper, whatever its strings hold") {
  const auto nested = [](int depth) {
    return std::string(depth, '[') + R"("[[\"[")" + std::string(depth, ']');
  };
  CHECK_NOTHROW(JsonFile(nested(200), "f.json"));
  CHECK_THROWS_WITH(JsonFile(nested(201), "f.json"), Says("limit of 200"));
}

TEST_CASE("a file of a newer version or another format is refused") {
  CHECK_THROWS_WITH(JsonFile(R"({"format": "a", "version": 2})", "f").expect_format("a", 1),
                    Says("upgrade offsim"));
  CHECK_THROWS_WITH(JsonFile(R"({"format": "b", "version": 1})", "f").expect_format("a", 1),
                    Says("format is \"b\""));
  CHECK_THROWS_WITH(JsonFile("[]", "f").expect_format("a", 1), Says("format is missing"));
}
