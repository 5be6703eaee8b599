offsim_folder(USES fmt::fmt nlohmann_json::nlohmann_json
              PRIVATE ZLIB::ZLIB unistring RapidJSON::headers Threads::Threads)
