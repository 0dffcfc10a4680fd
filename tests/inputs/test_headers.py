"""Detection of titles, headers and unit rows in delimited text files."""

import pytest

from inputs.fixtures import generate_words
from typicality import InputError


@pytest.mark.parametrize("first_row", ["Dull.", "Please say in a few words what you made of the film"])
def test_sentence_in_first_row_requires_header_option(read_rows, first_row):
    rows = [first_row, "a fine film", "a dull film", "see it twice", "not for me"]
    for text in ("\n".join(rows), "\n".join(f"{row},,{row.upper()}" for row in rows)):
        with pytest.raises(InputError, match="header=True or False"):
            read_rows(text)
        assert [len(read_rows(text, header=header)) for header in (True, False)] == [5, 6]
    survey = [f"When,{first_row}", *(f"2021-03-0{day},{row}" for day, row in enumerate(rows[1:], 1))]
    assert read_rows("\n".join(survey))[0] == ["When", first_row]


@pytest.mark.parametrize(
    ("name", "remainder"),
    [
        ("sms", ",spam\nwin cash now,spam\nsee you soon,ham\ncall me later,ham\nfree prize here,spam\n"),
        ("ore", ",400.5,402.5,404.5,406.5\n" + "a,.1,.5,.2,.6\n" * 4),
        ("ore", "".join(f",40{n}.5" for n in range(8)) + "\n" + "a,.1,.5,.2,.6,.3,.1,.4,.2\n" * 4),
    ],
)
def test_data_like_names_require_header_option(read_rows, name, remainder):
    with pytest.raises(InputError, match="header=True or False"):
        read_rows(name + remainder)
    assert (
        len(read_rows(name + remainder, header=True))
        == len(read_rows(name + remainder, key_columns=[name]))
        == 5
    )
    assert len(read_rows("text" + remainder)) == 5


@pytest.mark.parametrize("format", ["csv", "txt"])
@pytest.mark.parametrize(
    ("name", "make_value"),
    [
        ("Ort", lambda word: f"Bad {word}"),
        ("ort", str.title),
        ("Ticker", str.upper),
        ("plant_genus", str),
        ("sku", lambda word: f"{word}7"),
        ("\u6587\u672c", lambda word: "".join(chr(0x4E00 + ord(letter)) for letter in 2 * word)),
        ("Full name", str.title),
        ("productName", str.title),
    ],
)
def test_header_above_unique_words_is_detected_and_never_assumed(read_rows, format, name, make_value):
    rows = [[make_value(word)] for word in generate_words(30)]
    body = "".join(f"{cell}\n" for (cell,) in rows)
    assert read_rows(f"{name}\n{body}", format) == [[name], *rows]
    with pytest.raises(InputError, match="header=True or False"):
        read_rows(body, format)


def test_noun_list_requires_header_option(read_rows):
    nouns = "island\nriver\nmonth\nschool\ntable\n"
    with pytest.raises(InputError, match="header=True or False"):
        read_rows(nouns)
    assert len(read_rows("word\n" + nouns)) == 6
    with pytest.raises(InputError, match="header=True or False"):
        read_rows("account\nacid\nacorn\nacrobat\n")


def test_noun_is_header_only_if_all_first_cells_are_nouns(read_rows):
    words = generate_words(30)
    text = "\n".join(["discipline", *words])
    assert read_rows(text)[0] == read_rows("Our fields\n\n" + text)[0] == ["discipline"]
    with pytest.raises(InputError, match="header=True or False"):
        read_rows(text, "txt")
    assert len(read_rows("Service,3.2,4\n" + "Toys,5.9,49\nBooks,1.5,7\n" * 9)) == 20
    assert len(read_rows("\n".join(f"Where is the {word}?\t{word}" for word in ["school", *words]))) == 32


@pytest.mark.parametrize(
    ("header", "row"),
    [("Q1,Q2\nWhat is your age?,Where are you?", "{1}-{1}9,land {1}"), ("Feedback\ncomment", "it is a {0}")],
)
def test_second_header_row_above_text_requires_skip_option(read_rows, header, row):
    text = "\n".join([header, *(row.format(word, len(word)) for word in generate_words(30))])
    with pytest.raises(InputError, match="skip=1 if"):
        read_rows(text)
    assert [len(read_rows(text, skip=line_count)) for line_count in (1, 0)] == [31, 32]


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("day,force,path\n,(kN),", "day force path"),
        ("day,force,path\n,-,-", "day force path"),
        ("day,force,path\nDD,kN,mm\n,Avg,Smp", "day force path"),
        ("Price,Close,High\nTicker,A,A\nDate,,", "Price Close High"),
        ("when,left,left\nday,force,path", "day force path"),
        ("Bench 4\n\nday,force,path\n,kN,mm", "day force path"),
    ],
)
def test_unit_and_level_rows_are_merged_into_header(read_rows, header, names):
    rows = [[f"2023-01-{day}", f"{day}.5", "7"] for day in range(10, 30)]
    assert read_rows("\n".join([header, *map(",".join, rows)])) == [names.split(), *rows]


@pytest.mark.parametrize("first_row", ["low,high", "unknown,unknown", "unknown,", "NA,NA", "<0.1,<0.2"])
def test_non_numeric_data_row_is_not_a_unit_row(read_rows, first_row):
    text = f"x,y\n{first_row}\n" + "1.5,2.5\n" * 5 + "low,high\n" + "3.5,4.5\n" * 20
    assert read_rows(text, header=True)[1][0] == first_row.split(",")[0]


def test_data_row_with_id_is_not_a_unit_row(read_rows):
    rows = "".join(f"S{row},1.5,2.5\n" for row in range(1, 30))
    assert len(read_rows("sample,lead,zinc\nS0,ND,BDL\n" + rows)) == 31
    assert [
        len(read_rows("sample,lead,zinc\n,ppm,ppb\n" + rows, skip=line_count)) for line_count in (None, 0)
    ] == [30, 31]


def test_short_row_below_common_names_is_not_a_second_header(read_rows):
    rows = [f"say a {word} now,it is a {word}" for word in generate_words(30)]
    assert len(read_rows("\n".join(["prompt,response", "Hi,Hello", *rows]))) == 32


def test_row_of_missing_values_is_not_a_second_header(read_rows):
    assert len(read_rows("x,y\nNA,NA\n" + "1.5,2.5\n" * 30)) == 32


@pytest.mark.parametrize("header", ["texto,etiqueta", '\ufeff"text","label"', "0,1"])
def test_repeated_header_of_concatenated_text_tables_is_dropped(read_rows, header):
    body = "".join(f"es un {word},{'ab'[len(word) % 2]}\n" for word in generate_words(30))
    assert read_rows(f"{header}\n{body}" * 2)[1:] == [line.split(",") for line in (2 * body).splitlines()]


def test_unnamed_column_is_named_unless_it_is_an_index_level(read_rows):
    text = ",a,b,c,\n" + "".join(f"{row},1.5,2.5,3.5,7\n" for row in range(9))
    assert read_rows(text)[0] == ["", "a", "b", "c", "column4"]
    grouped = "label,,x,y\n" + "".join(f"cat,{row},1.5,2.5\n" for row in (7, 2, 5))
    assert read_rows(grouped)[0] == ["label", "", "x", "y"]


def test_empty_first_cell_above_missing_values_is_not_an_index(read_rows):
    rows = [f"{['', 'kg'][row % 2]},the {word} ratio" for row, word in enumerate(generate_words(30))]
    with pytest.raises(InputError, match="header=True or False"):
        read_rows("\n".join(rows))


def test_two_text_lines_require_header_option(read_rows):
    with pytest.raises(InputError, match="header=True or False"):
        read_rows("John Smith\nMary Smith\n")


def test_phrase_above_single_words_requires_skip_option(read_rows):
    text = "\n".join(["Survey results", *generate_words(30)])
    with pytest.raises(InputError, match="skip=1 if"):
        read_rows(text)
    assert read_rows(text, skip=0)[0] == ["Survey results"]
    assert read_rows(text.replace("Survey results", "Gene symbols"))[0] == ["Gene symbols"]


@pytest.mark.parametrize("template", ["/m/0{}\t/film/{}", "{}@a.org\t{}", "{}.mp3\t{}"])
def test_keys_and_addresses_are_not_column_names(read_rows, template):
    assert len(read_rows("\n".join(template.format(word, word) for word in generate_words(30)))) == 31


def test_singleton_category_in_first_row_requires_header_option(read_rows):
    with pytest.raises(InputError, match="header=True or False"):
        read_rows("erc\n" + "gcc\nhpc\ngc\n" * 20)
    with pytest.raises(InputError, match="header=True or False"):
        read_rows("city\n" + "city\nstate\n" * 20)
    assert read_rows("treat\n" + "ozone\n" * 20)[0] == ["treat"]
    assert read_rows("system\n" + "gcc\nhpc\n" * 60 + "erc\n")[0] == ["system"]


@pytest.mark.parametrize(
    ("names", "row"),
    [("Frage,Antwort", "Was ist {}?,Das ist {}."), ("Satz A,Satz B", "Es ist ein {0},Es war ein {0}")],
)
def test_header_is_detected_despite_one_short_row(read_rows, names, row):
    rows = [row.format(word, word) for word in generate_words(40)]
    assert read_rows("\n".join([names, *rows, "Hallo,Hallo"]))[0] == names.split(",")


@pytest.mark.parametrize(
    ("text", "format"),
    [
        ("system,You are kind.\n" + "".join(f"user,Who is {n}\nbot,It is {n}\n" for n in range(4)), "csv"),
        ("Hello\n" + "It is me\n" * 4, "txt"),
    ],
)
def test_single_outlier_cell_requires_header_option(read_rows, text, format):
    with pytest.raises(InputError, match="header=True or False"):
        read_rows(text, format)


def test_requested_name_above_common_word_is_not_a_title(read_rows):
    text = "Job title\nAuthor\n" + "Cook\nNurse\n" * 4
    with pytest.raises(InputError, match="skip=1 if"):
        read_rows(text)
    assert read_rows(text, key_columns=["job title"])[:2] == [["Job title"], ["Author"]]


@pytest.mark.parametrize(
    "row", ["Go {0}.\tVa {0} !", "{0}\tit is a {0} that is far too long for its story", "Who is {0}?\t{0}"]
)
def test_first_sentence_similar_to_the_rest_is_data(read_rows, row):
    assert len(read_rows("\n".join(map(row.format, generate_words(30))))) == 31


def test_multiword_name_above_text_list_is_header(read_rows):
    texts = "a fine film\nit is far too long\nsee it twice\nnot for me\n"
    assert read_rows("customer review text\n" + texts, "txt")[0] == ["customer review text"]
    with pytest.raises(InputError, match="header=True or False"):
        read_rows("the whole text\n" + texts, "txt")


def test_row_equal_to_header_is_kept_if_names_are_also_values(read_rows):
    assert len(read_rows("a,b\na,b\na,c\nd,b\n", header=True)) == 4
    assert len(read_rows("0\n0.5\n0\n1.5\n", header=True)) == 4
    assert len(read_rows("0,1,2\n4,4,1\n0,1,2\n3,1,1\n", header=False)) == 5


def test_header_with_unnamed_columns_is_not_a_title(read_rows):
    rows = read_rows("v1,v2,,,\nham,see you,,,\nspam,win,a,b,c\n" + "ham,hello,,,\n" * 5)
    assert (rows[0][:2], len(rows)) == (["v1", "v2"], 8)


@pytest.mark.parametrize(
    "text",
    [
        "17,0.5\n40,0.7,3.1\n23,0.2,4.5\n61,0.9,1.2\n",
        "age,height\n40,1.7,80\n23,1.6,55\n61,1.9,92\n",
        "Sales, 2020\n1,0.7,3.1\n2,0.2,4.5\n3,0.9,1.2\n",
    ],
)
def test_first_row_with_missing_cell_raises(read_rows, text):
    with pytest.raises(InputError, match="do not match its 3 column"):
        read_rows(text)


def test_data_dictionary_without_complete_header_requires_header_option(read_rows):
    rows = "age,age in years,\nsex,at birth,\nschool,the last one,\nq1,I like tea,mild\nq2,I like jam,mild\n"
    with pytest.raises(InputError, match="header=True or False"):
        read_rows(rows)
    assert read_rows(f"name,description,scale\n{rows}")[0] == ["name", "description", "scale"]


def test_padded_title_above_two_columns_requires_skip_option(read_rows):
    with pytest.raises(InputError, match="skip=2"):
        read_rows("Survey results,\n,\nwhat,MSQ\nid,\nstudy,\ncalm,MSQ\ntense,MSQ\nglad,\n")
