#include "offsim/core/json.hpp"

#include <nlohmann/json.hpp>

#include "support/catch.hpp"

using namespace offsim;

TEST_CASE("comments and trailing commas are skipped, but not inside text") {
  const JsonFile file(R"({ // a "note", with [ and {
    "path": "a//b,]\"/*", /* ] */ "list": [1, 2, /* last */ ],
  })",
                      "f.json");
  CHECK(dump_json(file.root().to_json(), -1) == R"({"path":"a//b,]\"/*","list":[1,2]})");
}

TEST_CASE("letter case and quotation marks do not change a value") {
  const JsonFile file(R"({"Depth": " 12", "RATE": "2.5e9", "wrap": "True", "kind": "Pinned"})", "f.json");
  const JsonValue root = file.root();
  CHECK_NOTHROW(root.allow_keys({"depth", "rate", "wrap", "kind"}));
  CHECK(root["depth"].integer() == 12);
  CHECK(root["rate"].number() == 2.5e9);
  CHECK(root["wrap"].boolean());
  CHECK(root["kind"].choice({"pageable", "pinned"}) == 1);
}

TEST_CASE("numbers of every size keep their value") {
  const std::string text =
      "[0,4294967295,4294967296,-1,9223372036854775807,0.5,1e+300,true,false,null,[],{}]";
  CHECK(dump_json(JsonFile(text, "f.json").root().to_json(), -1) == text);
}

TEST_CASE("an exact key wins over one in another case") {
  const JsonFile file(R"({"A": 1, "a": 2})", "f.json");
  CHECK(file.root()["a"].integer() == 2);
  CHECK(file.root()["A"].integer() == 1);
}

TEST_CASE("a key that stands twice is refused") {
  const JsonFile file(R"({"a": 1, "a": 2, "b": {"c": 1, "C": 2}})", "f.json");
  CHECK_THROWS_WITH(file.root()["a"], Says(R"(has "a" twice)"));
  CHECK_THROWS_WITH(file.root()["b"].allow_keys({"c"}), Says(R"(b has "c" twice)"));
}

TEST_CASE("an error names the value's place") {
  const JsonFile file(R"({"x": [[1], {"y": 0}, {"y": "nan", "z": 9223372036854775808}]})", "f.json");
  const JsonValue third = file.root()["x"].items(3)[2];
  CHECK_THROWS_WITH(third["y"].number(), Says(R"(f.json: x[2].y is "nan")"));
  CHECK_THROWS_WITH(third["z"].integer(), Says("f.json: x[2].z is 9.2"));
}

TEST_CASE("JSON that is empty, cut short or too deep says which") {
  CHECK_THROWS_WITH(JsonFile(" \n", "f.json"), Says("is empty"));
  CHECK_THROWS_WITH(JsonFile(R"({"a": "b\)", "f.json"), Says("not valid JSON"));
  CHECK_THROWS_WITH(JsonFile("[1] /*", "f.json"), Says("not valid JSON"));
  CHECK_THROWS_WITH(JsonFile("[1,\n-Infinity]", "f.json"), Says("line 2 has Infinity"));
  CHECK_THROWS_WITH(JsonFile("```json\n{}\n```", "f.json"), Says("Markdown fence"));
  CHECK_NOTHROW(JsonFile(std::string(200, '[') + std::string(200, ']'), "f.json"));
  CHECK_THROWS_WITH(JsonFile(std::string(201, '['), "f.json"), Says("limit of 200"));
}

TEST_CASE("Python's words and a loosely typed choice are understood, and text stays as it is") {
  const JsonFile file(R"({"a": True, "b": False, "c": None, "d": "True None", "e": " RTX 4090", "f": "yes"})",
                      "f.json");
  const JsonValue root = file.root();
  CHECK(root["a"].boolean());
  CHECK_FALSE(root["b"].boolean());
  CHECK_FALSE(root.find("c").has_value());
  CHECK(root["d"].text() == "True None");
  CHECK(root["e"].choice({"t4", "rtx-4090"}) == 1);
  CHECK(root["f"].boolean());
}
